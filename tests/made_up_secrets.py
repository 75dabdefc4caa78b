"""Made-up keys of many alphabets and lengths. Run it to see how many pass as harmless, and how much code is masked.

python tests/made_up_secrets.py [FOLDER_OF_CODE ...]
"""

import ast
import random
import string
import sys
from pathlib import Path

from bisect_repro.trace.secrets.harmless import masked
from bisect_repro.trace.secrets.scrubber import SecretScrubber

ALPHABETS = {
    "letters and digits": string.ascii_letters + string.digits,
    "base64": string.ascii_letters + string.digits + "+/",
    "base64 for URLs": string.ascii_letters + string.digits + "-_",
    "hexadecimal": "0123456789abcdef",
    "base32": string.ascii_uppercase + "234567",
    "lower case and digits": string.ascii_lowercase + string.digits,
    "letters": string.ascii_letters,
    "lower case": string.ascii_lowercase,
    "with !@#$%^&*": string.ascii_letters + string.digits + "!@#$%^&*",
    "all of ASCII": string.ascii_letters + string.digits + string.punctuation,
}
LENGTHS = (8, 12, 16, 20, 32, 64)


def new_key(chance, alphabet, length):
    return "".join(chance.choices(ALPHABETS[alphabet], k=length))


def fragments(key, length=6):
    return [key[start : start + length] for start in range(len(key) - length + 1)]


def share_that_leaks(alphabet, length, tries=2000, seed=4):
    """The share of random keys of which six characters in a row are left."""
    chance = random.Random(seed)
    keys = [new_key(chance, alphabet, length) for _ in range(tries)]
    return sum(any(map(masked(key).__contains__, fragments(key))) for key in keys) / tries


def lines_and_literals(folder):
    """The lines of the Python files in a folder that are not blank, and their string literals."""
    lines, literals = [], []
    for path in sorted(Path(folder).rglob("*.py")):
        source = path.read_text(errors="replace")
        lines += filter(None, (line.strip()[:300] for line in source.splitlines()))
        constants = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
        literals += [value for value in constants if isinstance(value, str)]
    return lines, literals


def changed(texts):
    scrubber = SecretScrubber()
    return [text for text in texts if scrubber.user_text(text) != text]


if __name__ == "__main__":
    print("| Alphabet |", " | ".join(map(str, LENGTHS)), "|")
    for name in ALPHABETS:
        print(f"| {name} |", " | ".join(f"{share_that_leaks(name, length):.1%}" for length in LENGTHS), "|")
    for folder in sys.argv[1:]:
        shares = [f"{len(changed(texts)) / len(texts):.2%} of {len(texts):,}" for texts in lines_and_literals(folder)]
        print(f"| {Path(folder).name} |", " | ".join(shares), "|")
