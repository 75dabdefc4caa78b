"""Tries bisect-repro on a real GPU, and prints tables to paste into a ticket.

    python tests/on_a_gpu.py

It needs PyTorch and pytest. Each part has a time limit, and together those come to under ten minutes.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import torch

TESTS = Path(__file__).resolve().parent
OUTCOMES = {"failure": "**failed**", "error": "**failed**", "skipped": "skipped"}


def run(seconds, *arguments):
    """What a part printed, also if it ran out of time."""
    command = [sys.executable, *map(str, arguments)]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds)
    except subprocess.TimeoutExpired as late:
        return f"{(late.stdout or b'').decode(errors='replace')}\n(stopped after {seconds} s)"
    return done.stdout.decode(errors="replace").strip()


def table_of_tests(seconds, selection):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        tests = TESTS / "frameworks" / "test_cuda.py"
        printed = run(seconds, "-m", "pytest", "-q", tests, "-k", selection, f"--junitxml={results}")
        if not results.exists():
            return f"```\n{printed}\n```"
        rows = ["| Test | Result | Seconds | Detail |", "|---|---|---|---|"]
        for case in ElementTree.parse(results).iter("testcase"):
            problem = next((each for each in case if each.tag in OUTCOMES), None)
            result, detail = ("passed", "") if problem is None else (OUTCOMES[problem.tag], problem.get("message", ""))
            detail = " ".join(detail.replace("|", "/").replace("`", "'").split())[:160]
            rows.append(
                f"| {case.get('name')} | {result} | {float(case.get('time')):.0f} | {detail and f'`{detail}`'} |"
            )
    return "\n".join(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", default="", help="run only the tests whose names match")
    selection = parser.parse_args().k
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU here.")
    gpu = torch.cuda.get_device_properties(0).name
    print(f"{gpu}, torch {torch.__version__}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}\n")
    print(table_of_tests(330, selection), end="\n\n", flush=True)
    if selection:
        return
    print(run(30, TESTS / "benchmarks" / "device_cost.py"), end="\n\n", flush=True)
    overhead = [TESTS / "benchmarks" / "overhead.py", "--device=cuda", "--rounds=3", "--long-run=8"]
    overhead += ["--only=DebugMode", "--only=ops", "--only=layers", "--only=steps", "mlp", "resnet18", "large"]
    print(f"Step time over a plain step:\n\n```\n{run(210, *overhead)}\n```")


if __name__ == "__main__":
    main()
