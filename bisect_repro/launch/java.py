"""Builds the Java agent on first use, into the user's cache."""

import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

from bisect_repro.errors import RunError
from bisect_repro.outputs import cache_folder, say

_SOURCES = Path(__file__).resolve().parent.parent / "clients" / "java" / "agent"
_BYTE_BUDDY = "net.bytebuddy:byte-buddy:1.18.17"
_MANIFEST = "Manifest-Version: 1.0\nPremain-Class: bisectrepro.agent.Bridge\nCan-Retransform-Classes: true\n"


def java_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Without an agent the command runs all the same, since it may record itself or be Python's after all."""
    bridge = _bridge()
    if bridge is None:
        return {}
    # On the boot path too, where java.util.Random can reach it.
    ours = f'"-Xbootclasspath/a:{bridge}" "-javaagent:{bridge}={bridge.parent}"'
    return {"JAVA_TOOL_OPTIONS": f"{environment.get('JAVA_TOOL_OPTIONS', '')} {ours}".strip()}


@functools.cache
def _bridge() -> Path | None:
    sources = sorted(_SOURCES.glob("*.java"))
    version = hashlib.sha256(b"".join([_BYTE_BUDDY.encode(), *map(Path.read_bytes, sources)])).hexdigest()[:16]
    folder = cache_folder() / f"java-{version}"
    try:
        if not folder.is_dir():
            say("building the Java agent. This happens once.")
            _build(sources, folder)
    except (RunError, OSError) as error:
        say(f"Java programs are not recorded unless they call the client: the agent could not be built. {error}")
        return None
    return folder / "bridge.jar"


def _build(sources: list[Path], folder: Path) -> None:
    """The folder appears whole or not at all, also where two commands build at once."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        built, bridge = Path(work, "built"), Path(work, "bridge")
        # Even Java 8 must be able to load the bridge, or it would refuse to run the user's program.
        _run("javac", "--release", "8", "-d", bridge, _SOURCES / "Bridge.java")
        copy = ("dependency:copy", f"-Dartifact={_BYTE_BUDDY}", "-Dmdep.stripVersion", f"-DoutputDirectory={built}")
        _run("mvn", "--batch-mode", "--quiet", *copy)
        options = ("--release", "11", "-encoding", "UTF-8", "-cp", f"{bridge}{os.pathsep}{built / 'byte-buddy.jar'}")
        _run("javac", *options, "-d", built / "classes", *(each for each in sources if each.stem != "Bridge"))
        with zipfile.ZipFile(built / "bridge.jar", "w") as jar:
            jar.writestr("META-INF/MANIFEST.MF", _MANIFEST)
            for compiled in bridge.rglob("*.class"):
                jar.write(compiled, compiled.relative_to(bridge))
        if not folder.is_dir():
            built.rename(folder)


def _run(tool: str, *arguments: str | Path) -> None:
    if not shutil.which(tool):
        what = "Maven, to fetch Byte Buddy" if tool == "mvn" else "a JDK of version 11 or later"
        raise RunError(f"It needs {what}, and {tool} is not on PATH.")
    # In a folder with no pom.xml, so that the user's project plays no part.
    done = subprocess.run([tool, *arguments], cwd=_SOURCES, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = (done.stdout + done.stderr).splitlines()
        cause = next((line for line in lines if "error" in line.lower()), "".join(lines[:1]))
        raise RunError(f"{tool} failed: {cause}")
