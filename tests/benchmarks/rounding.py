"""Does `check --tolerant` pass clean runs in low precision, and how small a fault does it find among their rounding?

python tests/benchmarks/rounding.py [--trials bfloat16,float16,planted] [ARCHITECTURE ...]
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import architectures

TRIALS = {
    "bfloat16": ["--autocast", "bfloat16"],
    "float16": ["--autocast", "float16"],
    "planted": ["--autocast", "bfloat16", "--plant"],
}


def check(name, trial):
    plain = [sys.executable, str(Path(architectures.__file__).absolute()), name]
    options = ["--tolerant", "--json", "--keep-writes", "--against", shlex.join([*plain, *TRIALS[trial]])]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "bisect_repro", "check", *options, "--folder", folder, "--", *plain]
        done = subprocess.run(command, capture_output=True, text=True)
    if not done.stdout:
        return f"trouble: {done.stderr[-300:]}"
    report = json.loads(done.stdout)
    return faults_found(name, report) if trial == "planted" else clean_result(report)


def clean_result(report):
    by_compare = report["check"]["experiments"][0]["result"].startswith("no difference beyond")
    layers = [layer for layer in report["tolerance"].get("layers", []) if layer["limit"] and layer["error"]]
    nearest = max((layer["error"] / layer["limit"] for layer in layers), default=0)
    failures = "; ".join(f"{each['module']}: {each['summary']}" for each in report["findings"])
    return (
        f"{report['verdict']}, and {'so' if by_compare else 'not'} by the fixed limits; "
        f"the nearest layer is at {nearest:.2f} of its limit. {failures}"
    )


def faults_found(name, report):
    planted = architectures.planted_layers(architectures.build(name))
    blamed = {layer["layer"] for layer in report["tolerance"].get("layers", []) if layer["too_large"]}
    found = [f"{size:.1%}" for path, size in planted.items() if path in blamed]
    innocent = [each["module"] for each in report["findings"] if each["module"] not in planted]
    return f"found {', '.join(found) or 'none'}; innocent layers blamed: {innocent}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(architectures.ARCHITECTURES))
    parser.add_argument("--trials", default=",".join(TRIALS))
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    work = [(name, trial) for trial in options.trials.split(",") for name in options.names]
    with ThreadPoolExecutor(options.jobs) as pool:
        for (name, trial), result in zip(work, pool.map(lambda each: check(*each), work), strict=True):
            print(f"{name:13} {trial:9} {result}", flush=True)
