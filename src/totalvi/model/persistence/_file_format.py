"""The saved-model file: a NumPy archive of plain arrays, one of which is a JSON header."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import totalvi
from totalvi.model.persistence._migrations import MIGRATIONS

FORMAT_VERSION = 4
_HEADER_KEY = "header"
_MAX_UNCOMPRESSED_BYTES = 2**32


def get_model_path(directory: Path, prefix: str | None) -> Path:
    """Return the path of the model file in `directory`."""
    return directory / f"{prefix or ''}model.npz"


def write_model_file(
    path: Path, header: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]
) -> None:
    """Write `header` and `arrays` to `path`."""
    text = json.dumps(
        {"format_version": FORMAT_VERSION, "totalvi_version": totalvi.__version__, **header}
    )
    np.savez(
        path, allow_pickle=False, **{_HEADER_KEY: np.frombuffer(text.encode(), np.uint8), **arrays}
    )


def read_model_file(
    directory: Path, prefix: str | None
) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Return the header and the arrays. Nothing is unpickled, and checksums are verified."""
    path = directory if directory.is_file() else get_model_path(directory, prefix)
    if path.suffix == ".pt" or (not path.exists() and path.with_suffix(".pt").exists()):
        raise ValueError(
            f"{path.with_suffix('.pt')} is a scvi-tools model, whose architecture is incompatible. "
            "Open it with `scvi.model.TOTALVI.load`, or fit again with `totalvi.TOTALVI`."
        )
    if not path.exists():
        raise FileNotFoundError(
            f"No saved model at {path}. Pass the same `dir_path` and `prefix` as to `save`."
        )
    try:
        with zipfile.ZipFile(path) as zip_file:
            if sum(member.file_size for member in zip_file.infolist()) > _MAX_UNCOMPRESSED_BYTES:
                raise ValueError("its uncompressed size exceeds 4 GB")
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(arrays.pop(_HEADER_KEY).tobytes())
        version = int(header["format_version"])
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise ValueError(
            f"{path} is truncated, corrupt or not a totalvi model ({error}). Copy or save it again."
        ) from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} is in format version {version}, but this totalvi reads up to "
            f"{FORMAT_VERSION}. Upgrade totalvi to {header.get('totalvi_version')} or later."
        )
    for source_version, migrate in MIGRATIONS.items():
        if source_version >= version:
            migrate(header, arrays)
    return header, arrays
