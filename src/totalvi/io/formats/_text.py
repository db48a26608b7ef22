"""Reading plain or compressed text in chunks of bounded size."""

import bz2
import gzip
import lzma
from collections.abc import Generator
from io import StringIO
from pathlib import Path
from typing import Any

import pandas as pd

from totalvi._utils.limits import check_memory, check_size

MEMORY_HINT = "Read a filtered matrix or one sample at a time, or use a machine with more memory."
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_CHUNK_SIZE = 2**22


def iterate_text_chunks(path: Path) -> Generator[str]:
    """Yield chunks of complete lines. Raise as soon as a line exceeds the length limit."""
    with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
        try:
            file.buffer.peek(1)  # Separates an invalid gzip header from a later CRC failure.
        except gzip.BadGzipFile as error:
            raise ValueError(
                f"{path.name} is not compressed with gzip. Rename it without `.gz`."
            ) from error
        line_count = 0
        while chunk := file.read(_CHUNK_SIZE):
            line_start = chunk.rfind("\n") + 1
            while not chunk.endswith("\n") and (remainder := file.readline(_CHUNK_SIZE)):
                chunk += remainder
                check_size(len(chunk) - line_start, "characters", location="The start of a line")
            line_count += chunk.count("\n")
            check_size(line_count - 1, "cells", location=f"At one cell per line, {path.name}")
            yield chunk


def read_annotations(path: Path, **options: Any) -> pd.DataFrame:
    """Read a file of barcodes, features or samples as strings, without BD's ``##`` comments."""
    chunks, character_count = [], 0
    for chunk in iterate_text_chunks(path):
        chunks.append(chunk)
        character_count += len(chunk)
        check_memory(2 * character_count, location=path.name, hint=MEMORY_HINT)
    text = StringIO("".join(chunks))
    comment_count = next((index for index, line in enumerate(text) if line[:2] != "##"), 0)
    text.seek(0)
    return pd.read_csv(text, dtype=str, keep_default_na=False, skiprows=comment_count, **options)
