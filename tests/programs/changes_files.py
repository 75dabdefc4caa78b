"""Makes random changes, of every kind, to the files under a folder. Its arguments are a seed and that folder."""

import contextlib
import mmap
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

chance, root = random.Random(int(sys.argv[1])), Path(sys.argv[2])
still_open = []


def old():
    return chance.choice(sorted(root.rglob("*")) or [root / "none"])


def new():
    folders = [root, *(path for path in sorted(root.rglob("*")) if path.is_dir() and not path.is_symlink())]
    return chance.choice(folders) / chance.choice("abcdef")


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


CHANGES = [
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
    lambda: new().symlink_to(old()),
    lambda: new().hardlink_to(old()),
    lambda: os.truncate(old(), chance.randrange(100)),
    lambda: old().chmod(0o700),
    lambda: either().touch(),
    lambda: shutil.copy2(old(), either()),
]
BY_CHILDREN = ['echo x >> "$0"', 'rm -r "$0"', 'mv "$0" "$1"', 'cp -r "$0" "$1"', 'sed -i s/a/b/ "$0"']
if "children" in sys.argv:
    CHANGES += [lambda line=line: subprocess.run(["sh", "-c", line, old(), either()]) for line in BY_CHILDREN]

for _ in range(40):
    with contextlib.suppress(OSError, ValueError, IndexError):
        chance.choice(CHANGES)()
