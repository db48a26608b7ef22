"""HDF5 files of Cell Ranger, AnnData and MuData, and zarr stores."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anndata
import h5py
import mudata
import zarr
from anndata import AnnData

from totalvi._utils.limits import check_memory, check_size
from totalvi.data import Container
from totalvi.io.formats._text import MEMORY_HINT

_BYTES_PER_STRING = 64
_CELL_ARRAY = re.compile(r"(mod/[^/]+/)?obs(/.*)?|[^/]+/barcodes")
_UNREAD_IF_BACKED = re.compile(r"(mod/[^/]+/)?(X|layers|raw|obsp|varp)(/.*)?")
_BACKED_HINT = "Pass `backed=True` to leave the matrices on disk, or read a subset of the cells."


def is_zarr(path: Path) -> bool:
    """Return whether a directory is a zarr store, of version 2 or 3."""
    return any((path / name).is_file() for name in (".zgroup", "zarr.json"))


def _iterate_arrays(root: Any) -> Iterator[tuple[str, Any]]:
    nodes: dict[str, Any] = {}
    if isinstance(root, h5py.Group):
        root.visititems(nodes.__setitem__)
    else:
        nodes.update(root.members(max_depth=None))
    return ((name, node) for name, node in nodes.items() if getattr(node, "shape", None))


def check_store_size(
    root: Any, *, backed: bool = False, copy_count: int = 1, hint: str = _BACKED_HINT
) -> None:
    """Check the declared shapes in an HDF5 or zarr group against the limits and free memory."""
    byte_count = 0
    for name, array in _iterate_arrays(root):
        if backed and _UNREAD_IF_BACKED.fullmatch(name):
            continue
        if _CELL_ARRAY.fullmatch(name):
            check_size(array.shape[0], "cells", location="The file")
        elif name.endswith(("/data", "/indices")):
            check_size(array.shape[0], "stored counts", location="The file")
        item_size = _BYTES_PER_STRING if array.dtype.kind in "OT" else array.dtype.itemsize
        byte_count += math.prod(array.shape) * item_size
    check_memory(
        copy_count * byte_count // 4,
        location="Reading the file",
        hint=MEMORY_HINT if backed else hint,
    )


def _read_cellranger(path: Path) -> AnnData:
    import scanpy as sc

    try:
        return sc.io.read_10x_h5(path, gex_only=False)
    except Exception as error:
        if isinstance(error.__cause__, KeyError):  # scanpy wraps it in a plain Exception.
            raise error.__cause__ from None
        raise


def read_hdf5(path: Path) -> Container:
    """Read an HDF5 file according to its groups, regardless of its suffix."""
    with h5py.File(path) as file:
        groups = {name: set(item) for name, item in file.items() if isinstance(item, h5py.Group)}
        if "mod" in groups or ("obs" in file and "var" in file):
            check_store_size(file)
            reader = mudata.read_h5mu if "mod" in groups else anndata.read_h5ad
        elif any({"barcodes", "indptr"} <= names for names in groups.values()):
            # Splitting the matrix into modalities copies it.
            check_store_size(file, copy_count=2, hint=MEMORY_HINT)
            reader = _read_cellranger
        else:
            raise ValueError(
                "The HDF5 file is not a count matrix of Cell Ranger, AnnData or MuData. "
                "Cell Ranger's matrix is named filtered_feature_bc_matrix.h5."
            )
    return reader(path)


def read_zarr(path: Path) -> Container:
    """Read a zarr store of AnnData or MuData."""
    check_store_size(zarr.open_group(path, mode="r"))
    return mudata.read_zarr(path)
