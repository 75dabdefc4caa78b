"""Times programs in the private view that `check` gives each run, over the same programs on the real files."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from bisect_repro.launch.background import run_logged
from bisect_repro.protection.guard import Guard

ROUNDS = 5
SAMPLES = 5000
START = "import torch; torch.optim.SGD([torch.ones(1)])"
# These print the time of their own loop, which leaves start-up out.
TIMED = "import time\n{before}\nbegan = time.perf_counter()\n{work}\nprint(time.perf_counter() - began)"
MODEL = """import torch
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3)))
optimizer = torch.optim.Adam(model.parameters())"""
STEP = "optimizer.zero_grad(); model(batch).sum().backward(); optimizer.step()"
LOADER = """
samples = torch.utils.data.DataLoader(range(5000), 64, num_workers=2, collate_fn=lambda numbers: torch.stack(
    [torch.frombuffer(bytearray(open(f"data/{number}", "rb").read()), dtype=torch.float32)[:256] for number in numbers]
))"""
PROGRAMS = {
    "Starting Python": "pass",
    "Starting PyTorch, with an optimizer": START,
    "The same, after a file was written": f"open('checkpoint', 'w'); {START}",
    "1,000 steps of the MLP": TIMED.format(
        before=f"{MODEL}\nbatch = torch.ones(64, 256)", work=f"for _ in range(1000): {STEP}"
    ),
    "The MLP on 5,000 files, with two loader workers": TIMED.format(
        before=MODEL + LOADER, work=f"for batch in samples: {STEP}"
    ),
    "Writing 1 GB": TIMED.format(before="data = bytes(10**9)", work="open('checkpoint', 'wb').write(data)"),
    "Writing 5,000 small files": TIMED.format(
        before="import os; os.mkdir('out')", work="for number in range(5000): open(f'out/{number}', 'w').write('x')"
    ),
}


def seconds(code, guard):
    log, began = Path("checked/log"), time.perf_counter()
    status = run_logged([sys.executable, "-c", code], os.environ | {"OMP_NUM_THREADS": "1"}, log, lambda: False, guard)
    whole, printed = time.perf_counter() - began, log.read_text()
    assert status == 0, printed
    if guard:
        guard.start_afresh()
    os.system("rm -rf out checkpoint")
    return float(printed) if printed else whole


def main():
    Path("checked").mkdir()
    Path("data").mkdir()
    for number in range(SAMPLES):
        Path("data", str(number)).write_bytes(bytes(2**16))
    print("| Program | Plain | In a view | Ratio |\n|---|---|---|---|")
    with Guard(Path("checked"), print) as guard:
        for name, code in PROGRAMS.items():
            times = [(seconds(code, None), seconds(code, guard)) for _ in range(ROUNDS)]
            plain, in_view = map(statistics.median, zip(*times, strict=True))
            print(f"| {name} | {plain:.2f} s | {in_view:.2f} s | {in_view / plain:.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as folder:
        os.chdir(folder)
        main()
