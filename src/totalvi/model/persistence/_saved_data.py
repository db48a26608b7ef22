"""The data file that `save(save_anndata=True)` writes beside a model file."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from totalvi._utils.files import find_input_alias
from totalvi.model.persistence import _file_format

logger = logging.getLogger(__name__)


def get_data_path(model_path: Path, *, is_mudata: bool) -> Path:
    """Return the path of the data file of the model file `model_path`."""
    name = "mdata.h5mu" if is_mudata else "adata.h5ad"
    return model_path.with_name(model_path.name.removesuffix("model.npz") + name)


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 digest of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_saved_data(model_path: Path) -> Path | None:
    """Return the data file that was saved with `model_path`, unless it has since been modified."""
    try:
        header, _ = _file_format.read_model_file(model_path, None)
    except (FileNotFoundError, ValueError):
        return None
    data_path = get_data_path(model_path, is_mudata=header["layout"]["rna_modality"] is not None)
    if not (header["with_data"] and data_path.is_file()):
        return None
    expected_digest = header.get("data_digest")  # Absent from the files of version 0.3.1.
    return data_path if expected_digest in (None, compute_file_digest(data_path)) else None


def find_obsolete_data(model_path: Path, input_paths: Sequence[Path]) -> list[Path]:
    """Return the data files to delete when `model_path` is replaced, and log any that remain."""
    saved_path, obsolete_paths = find_saved_data(model_path), []
    for is_mudata in (False, True):
        data_path = get_data_path(model_path, is_mudata=is_mudata)
        if data_path == saved_path and find_input_alias(data_path, input_paths) is None:
            obsolete_paths.append(data_path)
        elif data_path.exists():
            logger.warning(
                "%s is an input, or was not written by `save`, so it is not replaced. Check it "
                "for counts and barcodes before you share the directory.",
                data_path,
            )
    return obsolete_paths
