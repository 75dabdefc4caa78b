"""Makes random changes, of every kind, to the files under a folder, and prints all that it sees of them.

Its arguments are a seed and that folder.
"""

import errno
import hashlib
import mmap
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

chance, root = random.Random(int(sys.argv[1])), Path(sys.argv[2])
still_open = []
os.chdir(root)


def spelled(path):
    """Half the time, from the working folder, which may have been renamed or removed."""
    return Path(os.path.relpath(path)) if chance.random() < 0.5 else path


def old():
    return spelled(chance.choice(sorted(root.rglob("*")) or [root / "none"]))


def new():
    folders = [root, *(path for path in sorted(root.rglob("*")) if path.is_dir() and not path.is_symlink())]
    return spelled(chance.choice(folders) / chance.choice("abcdef"))


def either():
    return chance.choice([old, new])()


def write(mode):
    file = either().open(mode, buffering=0)
    file.seek(chance.randrange(2**21))
    file.write(chance.randbytes(50))
    still_open.append(file)


def through_a_map():
    with old().open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:1] = b"!"


def atomically():
    draft = new()
    draft.write_text("new")
    draft.replace(either())


def through_a_descriptor():
    descriptor = os.open(old(), os.O_RDONLY)
    chance.choice([os.chmod, lambda *_: os.utime(descriptor), reopen])(descriptor, 0o750)
    os.close(descriptor)


def reopen(descriptor, _):
    Path(f"/proc/self/fd/{descriptor}").write_text("again")


def kind_of(entry):
    return entry.name, entry.is_symlink(), entry.is_dir(follow_symlinks=False)


def describe(path):
    status = path.lstat()
    if path.is_symlink():
        return path.readlink(), path.exists()
    if path.is_dir():
        return status.st_mode, sorted(map(kind_of, os.scandir(path)))
    return status.st_mode, status.st_size, status.st_nlink, hashlib.md5(path.read_bytes()).hexdigest()


def shell(line):
    source, target = old(), either()
    if not target.resolve().is_relative_to(source.resolve()):  # how far a copy into itself gets depends on inodes
        print(line, subprocess.run(["sh", "-c", line, source, target], capture_output=True).returncode)


CHANGES = [
    lambda: os.chdir(old()),
    lambda: os.chdir(root),
    lambda: print(os.getcwd()),
    lambda: print(describe(either())),
    lambda: either().open("xb").close(),
    lambda: os.rename(either(), either()),
    through_a_descriptor,
    lambda: write("wb"),
    lambda: write("ab"),
    lambda: write("r+b"),
    lambda: chance.choice(still_open).write(b"later"),
    through_a_map,
    atomically,
    lambda: old().unlink(),
    lambda: old().rmdir(),
    lambda: shutil.rmtree(old()),
    lambda: old().rename(either()),
    lambda: old().rename(new()),
    lambda: new().mkdir(),
    lambda: new().symlink_to(os.path.abspath(old())),  # a target with ".." could lead out of the folder
    lambda: new().symlink_to(chance.choice("abcdef")),
    lambda: new().hardlink_to(old()),
    lambda: os.truncate(old(), chance.randrange(100)),
    lambda: old().chmod(0o700),
    lambda: either().touch(),
    lambda: shutil.copy2(old(), either()),
]
BY_CHILDREN = ['echo x >> "$0"', 'rm -r "$0"', 'mv "$0" "$1"', 'cp -r "$0" "$1"', 'sed -i s/a/b/ "$0"']
CHANGES += [lambda line=line: shell(line) for line in BY_CHILDREN]

for _ in range(60):
    number = chance.randrange(len(CHANGES))
    try:
        CHANGES[number]()
    except (OSError, ValueError, IndexError, RuntimeError) as error:
        print(number, "fails:", errno.errorcode.get(getattr(error, "errno", None)) or type(error).__name__)
for path in sorted(root.rglob("*")):
    print(path, describe(path))
