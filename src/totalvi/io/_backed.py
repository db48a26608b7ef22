"""Opening AnnData and MuData stores with their matrices left on disk."""

from pathlib import Path
from typing import Any

import h5py
import zarr
from anndata import AnnData
from anndata.io import read_elem, sparse_dataset
from mudata import MuData

from totalvi.data import Container
from totalvi.io._annotations import copy_annotations
from totalvi.io.formats._stores import check_store_size

_ANNOTATION_KEYS = ("obs", "var", "obsm", "varm", "uns")


def _open_matrix(node: Any) -> Any:
    if node.attrs.get("encoding-type") == "null":
        return None
    return sparse_dataset(node) if isinstance(node, h5py.Group | zarr.Group) else node


def _read_annotations(group: Any) -> dict[str, Any]:
    return {name: read_elem(group[name]) for name in _ANNOTATION_KEYS if name in group}


def _open_modality(group: Any) -> AnnData:
    """Open `group` with `X` and, unlike anndata's ``backed="r"``, the layers on disk."""
    layers = {name: _open_matrix(group["layers"][name]) for name in group.get("layers", ())}
    return AnnData(
        _open_matrix(group["X"]) if "X" in group else None,
        **_read_annotations(group),
        layers=layers,
    )


def open_backed(path: Path) -> Container:
    """Open an .h5ad or .h5mu file, or a zarr store, for reading."""
    if not (path.is_dir() or path.suffix.lower() in (".h5ad", ".h5mu")):
        raise ValueError(
            f"`backed=True` requires an .h5ad or .h5mu file or a zarr store, got {path.name!r}. "
            "Read it without `backed`, and save it in one of these formats."
        )
    root: Any = zarr.open_group(path, mode="r") if path.is_dir() else h5py.File(path)
    check_store_size(root, backed=True)
    if "mod" not in root:
        return _open_modality(root)
    names = root["mod"].attrs.get("mod-order", list(root["mod"]))
    modalities: dict[str, AnnData] = {}
    for name in names:
        modalities[name] = modality = _open_modality(root["mod"][name])
        if modality.obs_names.equals(cells := modalities[names[0]].obs_names):
            modality.obs.index = cells  # Each copy of a million barcodes takes 0.1 GB.
    mdata = MuData(modalities)
    copy_annotations(_read_annotations(root), names, mdata)
    return mdata
