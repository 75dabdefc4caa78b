"""The fixtures that end with a `/// fault` block, which says how to run them and what the report must find.

`python tests/faults.py` writes the report of each saved pair of captures again.
`python tests/faults.py NAME...` also captures those fixtures anew. It imports no framework.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import bisect_repro

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
SAVED = FIXTURES / "saved"


@dataclass(frozen=True)
class Fault:
    path: Path
    cause: str
    step: int
    says: str  # a phrase of the summary or the evidence
    a: str = ""  # the arguments of each run, and any NAME=value variables
    b: str = ""
    machine: str = ""  # the only CPU on which it shows

    @property
    def name(self):
        return "-".join(self.path.relative_to(FIXTURES).with_suffix("").parts)

    @property
    def marked_lines(self):
        lines = self.path.read_text().splitlines()
        return {number for number, line in enumerate(lines, 1) if line.endswith("# fault")}

    def capture(self, source=None, variables=None, options=()):
        """Write a.h5 and b.h5 here. `source` replaces the script, and `variables` has a dict for each run."""
        Path(self.path.name).write_text(source or self.path.read_text())
        path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        for side, words in {"a": self.a.split(), "b": self.b.split()}.items():
            own = dict(word.split("=") for word in words if "=" in word)
            command = ["python", self.path.name, *(word for word in words if "=" not in word)]
            done = subprocess.run(
                ["bisect-repro", "capture", "-o", f"{side}.h5", *options, "--", *command],
                env=os.environ | path | (variables or {}).get(side, {}) | own,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0 and "recording stopped" not in done.stderr, done.stderr

    def unpack(self):
        """Put the saved a.h5 and b.h5 here."""
        with tarfile.open(SAVED / f"{self.name}.tar.xz") as archive:
            for name in ("a.h5", "b.h5"):
                with open(name, "wb") as file:
                    shutil.copyfileobj(archive.extractfile(name), file)

    def pack(self):
        with tarfile.open(SAVED / f"{self.name}.tar.xz", "w:xz") as archive:
            for name in ("a.h5", "b.h5"):
                data = Path(name).read_bytes()
                entry = tarfile.TarInfo(name)  # carries no time or owner
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))

    @property
    def saved_report(self):
        return SAVED / f"{self.name}.txt"

    def assert_found(self, report):
        finding = report.findings[0]
        assert (report.verdict, finding.cause, finding.step) == ("diverged", self.cause, self.step), str(report)
        assert self.says in " ".join([finding.summary, *finding.evidence]), str(report)
        named = {frame.line for frame in (*finding.stack, *finding.origin) if frame.file == self.path.name}
        assert not self.marked_lines or self.marked_lines & named, str(report)


def _read_faults():
    for path in sorted(FIXTURES.rglob("*.py")):
        if block := re.search(r"^# /// fault\n(.*?)^# ///$", path.read_text(), re.MULTILINE | re.DOTALL):
            yield Fault(path, **tomllib.loads(re.sub(r"(?m)^# ", "", block[1])))


FAULTS = {fault.name: fault for fault in _read_faults()}


def main(names):
    for name, fault in FAULTS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            if name in names:
                fault.capture(options=["--budget", "16kB"])
                fault.pack()
            fault.unpack()
            fault.saved_report.write_text(str(bisect_repro.compare("a.h5", "b.h5")), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
