"""An .h5ad and .h5mu writer that accepts any string as a key and raises on a full disk."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.abc import CSRDataset
from anndata.io import write_elem
from mudata import MuData
from scipy import sparse

_MUDATA_FORMAT_VERSION = "0.1.0"
_MUDATA_HEADER_SIZE = 512
_ANNOTATION_KEYS = ("obs", "var", "obsm", "varm", "obsp", "varp", "uns")
_COPY_CHUNK_SIZE, _STORAGE_CHUNK_SIZE = 2**22, 2**16  # In matrix entries.


class _DeferredErrorFile(io.FileIO):
    """A file that stores its first write error in `error`, and does not raise it.

    HDF5 writes while it closes an object. If that write fails, the object is left partly freed and
    the process ends in a segmentation fault (https://github.com/h5py/h5py/issues/914). Writes
    after an error are therefore buffered in memory, where HDF5 can read them back.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self.error: BaseException | None = None
        self._buffered_writes: list[tuple[int, bytes]] = []

    def write(self, buffer: Any) -> int:
        data, offset = memoryview(buffer).cast("B"), self.tell()
        try:
            written_size = 0
            while self.error is None and written_size < len(data):
                written_size += super().write(data[written_size:])
        except (OSError, KeyboardInterrupt) as error:
            self.error = error
        if self.error is not None:
            self._buffered_writes.append((offset, bytes(data)))
            self.seek(offset + len(data))
        return len(data)

    def readinto(self, buffer: Any) -> int:
        data, offset = memoryview(buffer).cast("B"), self.tell()
        read_size = super().readinto(data) or 0
        data[read_size:] = bytes(len(data) - read_size)
        for start, content in self._buffered_writes:
            lower, upper = max(start, offset), min(start + len(content), offset + len(data))
            if lower < upper:
                data[lower - offset : upper - offset] = content[lower - start : upper - start]
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return self.tell()

    def check_error(self) -> None:
        if self.error is not None:
            raise self.error


def _convert_to_writable(element: Any) -> Any:
    """Convert sparse DataFrame columns, which anndata cannot write, to dense ones."""
    if isinstance(element, Mapping):
        return {key: _convert_to_writable(value) for key, value in element.items()}
    if isinstance(element, pd.DataFrame):
        element = element.copy(deep=False)
        for column_index, dtype in enumerate(element.dtypes):
            if isinstance(dtype, pd.SparseDtype):
                element.isetitem(column_index, element.iloc[:, column_index].sparse.to_dense())
    return element


def _has_slash_key(element: Any) -> bool:
    if isinstance(element, pd.DataFrame):
        return any("/" in str(key) for key in (element.index.name, *element.columns))
    if isinstance(element, Mapping):
        return any("/" in str(key) or _has_slash_key(value) for key, value in element.items())
    return hasattr(element, "varm") and any(map(_has_slash_key, (element.var, element.varm)))  # raw


class Hdf5Writer:
    """An open .h5ad or .h5mu file. Each method raises the `OSError` of a failed write."""

    def __init__(self, root: h5py.File, file: _DeferredErrorFile) -> None:
        self.root, self._file = root, file

    def write_rows(self, key: str, start: int, values: Any) -> None:
        """Write `values` to the dataset `key`, from row `start`."""
        self.root[key][start : start + len(values)] = values
        self._file.check_error()

    def write_sparse_chunks(
        self, key: str, chunks: Iterable[Any], column_count: int, dtype: Any, **dataset_kwargs: Any
    ) -> None:
        """Write the CSR matrices `chunks` as consecutive rows of one CSR matrix `key`."""
        group, row_lengths = self.root.create_group(key), [np.zeros(1, np.int64)]
        options = {"chunks": (_STORAGE_CHUNK_SIZE,), "maxshape": (None,)} | dataset_kwargs
        datasets = {
            name: group.create_dataset(name, (0,), dataset_dtype, **options)
            for name, dataset_dtype in (("data", dtype), ("indices", np.int32))
        }
        for chunk in chunks:
            for name, dataset in datasets.items():
                start = len(dataset)
                dataset.resize((start + chunk.nnz,))
                dataset[start:] = getattr(chunk, name).astype(dataset.dtype, copy=False)
            row_lengths.append(np.diff(chunk.indptr))
            self._file.check_error()
        group["indptr"] = indptr = np.concatenate(row_lengths).cumsum()
        group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0"})
        group.attrs["shape"] = len(indptr) - 1, column_count
        self._file.check_error()

    def _copy_matrix(self, key: str, matrix: Any, **dataset_kwargs: Any) -> None:
        """Copy an on-disk `matrix` in chunks of rows; `write_elem` would load all of it."""
        is_sparse, (row_count, column_count) = isinstance(matrix, CSRDataset), matrix.shape
        value_count = matrix.group["data"].shape[0] if is_sparse else matrix.size
        step = max(1, _COPY_CHUNK_SIZE * row_count // max(value_count, 1))
        starts = range(0, row_count, step)
        chunks = (matrix[start : min(start + step, row_count)] for start in starts)
        if is_sparse:
            self.write_sparse_chunks(key, chunks, column_count, matrix.dtype, **dataset_kwargs)
            return
        dataset = self.root.create_dataset(key, matrix.shape, matrix.dtype, **dataset_kwargs)
        dataset.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
        for start, chunk in zip(starts, chunks, strict=True):
            self.write_rows(key, start, chunk)

    def write_container(
        self,
        container: AnnData | MuData,
        group_key: str = "/",
        *,
        as_dense: Sequence[str] = (),
        convert_strings_to_categoricals: bool = True,
        compat: Any = "0.13",
        **dataset_kwargs: Any,
    ) -> None:
        """Write `container`, with the options of `AnnData.write_h5ad`. It is not modified.

        The libraries' writers take only a path, and mudata's cannot store a key that contains "/".
        """
        group = self.root.require_group(group_key)
        elements = {key: getattr(container, key) for key in _ANNOTATION_KEYS}
        disk_matrices = {}
        if convert_strings_to_categoricals:
            for key in ("obs", "var"):
                elements[key] = elements[key].copy()
                AnnData().strings_to_categoricals(elements[key])
        if isinstance(container, MuData):
            elements |= {"obsmap": container.obsmap, "varmap": container.varmap}
            group.attrs.update({"encoding-type": "mudata", "axis": container.axis})
            group.attrs["encoding-version"] = _MUDATA_FORMAT_VERSION
            group.attrs.update({"encoder": "mudata", "encoder-version": version("mudata")})
            group.create_group("mod").attrs["mod-order"] = list(container.mod)
            for name, adata in container.mod.items():
                if "/" in name:
                    raise ValueError(f"The modality name {name!r} contains '/'. Rename it.")
                self.write_container(
                    adata,
                    f"mod/{name}",
                    as_dense=as_dense,
                    convert_strings_to_categoricals=convert_strings_to_categoricals,
                    compat=compat,
                    **dataset_kwargs,
                )
        else:
            layers = {key: values for key, values in container.layers.items() if key is not None}
            elements |= {"X": container.X, "layers": layers, "raw": container.raw}
            group.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
            if set(as_dense) - {"X"}:
                raise ValueError(f"`as_dense` supports only 'X', got {as_dense!r}.")
            if as_dense and sparse.issparse(container.X):
                elements["X"] = container.X.toarray()
            for prefix, matrices in (("", elements), ("layers/", layers)):
                for key, matrix in list(matrices.items()):
                    if isinstance(matrix, CSRDataset | h5py.Dataset) and "/" not in key:
                        disk_matrices[f"{group.name}/{prefix}{key}"] = matrices.pop(key)
        for key, element in elements.items():
            if element is not None:
                # Only anndata 0.14 and later read the encoding that allows "/" in keys.
                write_elem(
                    group,
                    key,
                    _convert_to_writable(element),
                    dataset_kwargs=dataset_kwargs,
                    compat="0.14" if _has_slash_key(element) else compat,
                )
                self._file.check_error()
        for key, matrix in disk_matrices.items():
            self._copy_matrix(key, matrix, **dataset_kwargs)


@contextmanager
def create_hdf5(path: Path, container: AnnData | MuData, **options: Any) -> Iterator[Hdf5Writer]:
    """Write `container` to `path`, and yield the open file so that datasets can be added."""
    header_size = _MUDATA_HEADER_SIZE if isinstance(container, MuData) else 0
    with _DeferredErrorFile(path) as file:
        with h5py.File(file, "w", userblock_size=header_size) as root:
            writer = Hdf5Writer(root, file)
            writer.write_container(container, **options)
            yield writer
        if header_size:
            header = (
                f"MuData (format-version={_MUDATA_FORMAT_VERSION};creator=mudata;"
                f"creator-version={version('mudata')})"
            )
            file.seek(0)
            file.write(header.encode().ljust(header_size, b"\0"))
        file.check_error()


def write_hdf5(path: Path, container: AnnData | MuData, **options: Any) -> None:
    """Write an AnnData in the .h5ad format, or a MuData in the .h5mu format."""
    with create_hdf5(path, container, **options):
        pass
