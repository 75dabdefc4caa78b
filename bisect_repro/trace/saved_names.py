"""How a capture tells one saved file from another, without keeping its name."""

import os
import zlib


def digest_of_name(path: "str | bytes | os.PathLike[str]") -> int:
    """It leaves out the folder, which may be named after the run."""
    return zlib.crc32(os.path.basename(os.fsencode(path)))
