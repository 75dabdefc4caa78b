"""Builds the DL4J programs of fixtures/dl4j with real DL4J, which Maven fetches. It imports no Python framework."""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from bisect_repro.launch.clients import CLIENTS
from bisect_repro.outputs import cache_folder

TESTS = Path(__file__).resolve().parent
PROJECT = TESTS.parent / "fixtures" / "dl4j"
SOURCES = [
    *sorted(PROJECT.rglob("*.java")),
    *sorted((TESTS / "programs" / "dl4j").glob("*.java")),
    TESTS / "frameworks" / "contract" / "WithDl4j.java",
    CLIENTS["java"].path,
]


@functools.cache
def built():
    """A copy of the project with its classes, and its class path in cp.txt. It is built once for all processes."""
    version = hashlib.sha256(b"".join(path.read_bytes() for path in [PROJECT / "pom.xml", *SOURCES])).hexdigest()
    folder = cache_folder() / f"dl4j-fixtures-{version[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_whole(folder):
            build(folder)
    return folder


def is_whole(folder):
    return (folder / "done").exists() and all(map(os.path.exists, jars(folder).split(os.pathsep)))


def jars(folder):
    return (folder / "cp.txt").read_text()


def build(folder):
    shutil.copy(PROJECT / "pom.xml", folder)
    subprocess.run(
        ["mvn", "-B", "-q", "dependency:build-classpath", "-Dmdep.outputFile=cp.txt"], cwd=folder, check=True
    )
    options = ["--release", "11", "-nowarn", "-d", folder / "target" / "classes", "-cp", jars(folder)]
    subprocess.run(["javac", *options, *SOURCES], check=True)
    (folder / "done").touch()


def java(program, *options, sources=PROJECT):
    """The command that runs one of the programs."""
    class_path = os.pathsep.join([str(built() / "target" / "classes"), jars(built())])
    return ["java", *options, f"-Dbisectrepro.sources={sources}", "-cp", class_path, program]
