"""Detection and decompression of compressed files.

This module imports no data-frame library, because the `export` command uses it.
"""

import re
from importlib import import_module
from pathlib import Path
from typing import IO

from calibrant.exceptions import InvalidParameterError

COMPRESSION_SUFFIXES = {
    ".7z",
    ".br",
    ".bz2",
    ".gz",
    ".lz4",
    ".lzma",
    ".snappy",
    ".xz",
    ".zip",
    ".zst",
    ".zstd",
}

# Each module is imported on first use, because a build of Python may lack it.
_SIGNATURES = {
    "compression.gzip": rb"\x1f\x8b",
    "compression.zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # or a skippable frame
    "compression.bz2": rb"BZh[1-9]1AY&SY",
    "compression.lzma": rb"\xfd7zXZ\x00",
}


def open_decompressed(file: IO[bytes]) -> IO[bytes]:
    """Return a decompressing stream if `file` is gzip, Zstandard, bzip2 or xz, else `file`."""
    header = file.read(10)
    file.seek(0)
    for module_name, signature in _SIGNATURES.items():
        if re.match(signature, header):
            return import_module(module_name).open(file)
    return file


def check_uncompressed_outputs(*outputs: Path | None) -> None:
    """Raise if any of `outputs`, which are written uncompressed, has a compression suffix."""
    for output in outputs:
        if output is not None and output.suffix.lower() in COMPRESSION_SUFFIXES:
            raise InvalidParameterError(
                f"{output} cannot be written compressed; remove the suffix {output.suffix}"
            )
