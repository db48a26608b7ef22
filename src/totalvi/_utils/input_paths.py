"""The files that an AnnData or a MuData was read from, or is backed by."""

import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import zarr
from anndata import AnnData
from anndata.abc import CSCDataset, CSRDataset
from mudata import MuData

_PATHS_BY_OBJECT_ID: dict[int, list[Path]] = {}


def _get_modalities(container: AnnData | MuData) -> list[AnnData]:
    return list(container.mod.values()) if isinstance(container, MuData) else [container]


def record_input_paths(container: AnnData | MuData, paths: Iterable[Path]) -> None:
    """Record the files that `container` was read from, without writing into the object."""
    file_paths = [path.resolve() for path in paths if path.is_file()]
    for data in (container, *_get_modalities(container)):
        _PATHS_BY_OBJECT_ID[id(data)] = file_paths
        weakref.finalize(data, _PATHS_BY_OBJECT_ID.pop, id(data), None)


def _iterate_storage_paths(matrix: Any) -> Iterator[Path]:
    node = matrix.group if isinstance(matrix, CSRDataset | CSCDataset) else matrix
    if isinstance(node, h5py.Dataset | h5py.Group) and node.id.valid:
        yield Path(node.file.filename)
    elif isinstance(node, zarr.Array | zarr.Group) and hasattr(node.store, "root"):
        yield Path(node.store.root)


def find_input_paths(*containers: AnnData | MuData | None) -> list[Path]:
    """Return the recorded input files of `containers`, and the stores that back their matrices."""
    paths: list[Path] = []
    for container in (container for container in containers if container is not None):
        for data in (container, *_get_modalities(container)):
            paths += _PATHS_BY_OBJECT_ID.get(id(data), [])
            if data.filename is not None:
                paths.append(Path(data.filename))
            if isinstance(data, AnnData):
                for matrix in data.layers.values():  # The layer `None` is X.
                    paths += _iterate_storage_paths(matrix)
    return paths
