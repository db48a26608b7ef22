"""Opening a path: its matrix, and the files of the same run that annotate it."""

import csv
import lzma
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
from anndata import AnnData

from totalvi._utils.warning_filters import MUDATA_WARNING_PATTERN, suppress_warnings
from totalvi.data import Container, keys
from totalvi.io._backed import open_backed
from totalvi.io._locate import (
    RunFiles,
    find_run_files,
    get_matrix_path,
    has_unfiltered_name,
    is_pipeline_file,
)
from totalvi.io._sample_labels import read_library_names, read_multi_samples, read_sample_tags
from totalvi.io.formats import open_file
from totalvi.io.formats._archive import ARCHIVE, extract_archive
from totalvi.io.formats._matrix_market import MATRIX_FILE
from totalvi.io.formats._stores import is_zarr
from totalvi.io.formats._table import Table
from totalvi.io.formats._text import MEMORY_HINT

_MAX_ARCHIVE_DEPTH = 2  # BD's MEX.zip, in an archive of the run.
_CORRUPT_FILE_ERRORS = (
    *(OSError, EOFError, KeyError, csv.Error),
    *(lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error),
)


@dataclass(frozen=True)
class Source:
    """The contents of one path passed to `read`."""

    path: Path
    content: Container | Table
    raw: Container | Table | None = None
    """Another matrix, with all barcodes of the run."""
    is_named_unfiltered: bool = False
    library_names: list[str] = field(default_factory=list)
    sample_tags: list[pd.Series] = field(default_factory=list)
    multi_samples: pd.Series | None = None
    """The sample of each cell of a ``cellranger multi`` run, including cells not in `content`."""

    @property
    def axes(self) -> list[pd.Index]:
        """The indices that may contain its barcodes."""
        content = self.content
        return (
            [content.rows, content.columns] if isinstance(content, Table) else [content.obs_names]
        )


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Convert the libraries' errors to a `ValueError` that names `path`."""
    try:
        yield
    except PermissionError:
        raise
    except UnicodeDecodeError as error:
        raise ValueError(
            f"Cannot read {path}. The file is not UTF-8 text or a supported format. Save a table "
            "as 'CSV UTF-8'; the name of a compressed table must end in .gz, .bz2 or .xz."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot read {path}. {error}") from error
    except MemoryError as error:
        raise ValueError(
            f"Cannot read {path}. The data exceeds the free memory. {MEMORY_HINT}"
        ) from error
    except _CORRUPT_FILE_ERRORS as error:
        raise ValueError(
            f"Cannot read {path}. The file is truncated or corrupt, or does not match its suffix "
            f"({' '.join(str(error).split())}). Copy or download it again."
        ) from error


def _tag_normalized_antibodies(adata: AnnData, matrix: Path) -> None:
    """Set Space Ranger's `normalized` tag, which MEX files lack, from its file of factors."""
    matrix_path = get_matrix_path(matrix)
    prefix = MATRIX_FILE.sub(r"\1", matrix.name) or matrix_path.name.partition("filtered_")[0]
    factors = matrix_path.parent / f"{prefix}isotype_normalization_factors.csv"
    if "feature_types" in adata.var and (factors.exists() or Path(f"{factors}.gz").exists()):
        adata.var[keys.NORMALIZED] = adata.var["feature_types"] == "Antibody Capture"


def _open_path(path: Path, archive_depth: int = 0) -> Source:
    is_directory = path.is_dir() and not is_zarr(path)
    files = find_run_files(path) if is_directory else RunFiles(path)
    if ARCHIVE.fullmatch(files.cells.name) and files.cells.is_file():
        if archive_depth == _MAX_ARCHIVE_DEPTH:
            raise ValueError(
                f"Archives are nested more than {_MAX_ARCHIVE_DEPTH} levels deep, at "
                f"{files.cells.name!r}. Extract them, and pass the directory."
            )
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = extract_archive(files.cells, is_pipeline_file, Path(temporary_directory))
            source = _open_path(directory, archive_depth + 1)
    else:
        content = open_file(files.cells)
        is_named_unfiltered = has_unfiltered_name(files.cells)
        sample_tags = []
        if isinstance(content, AnnData) and MATRIX_FILE.fullmatch(files.cells.name):
            if not is_named_unfiltered:
                _tag_normalized_antibodies(content, files.cells)
            if keys.SAMPLE in content.obs:  # From Parse's cell_metadata.csv.
                sample_tags = [content.obs.pop(keys.SAMPLE)]
        source = Source(
            path,
            content,
            is_named_unfiltered=is_named_unfiltered,
            library_names=[] if files.cells.is_dir() else read_library_names(files.cells),
            sample_tags=sample_tags,
            multi_samples=read_multi_samples(files.samples),
        )
    if files.raw is not None:
        source = replace(source, raw=_open_path(files.raw, archive_depth).content)
    if any(axis[:1].str.isdigit().any() for axis in source.axes) and not source.sample_tags:
        source = replace(source, sample_tags=read_sample_tags(files.cells))
    return source


def open_source(path: Path, *, backed: bool = False) -> Source:
    """Open a file, a directory or an archive."""
    with translate_errors(path):
        if backed:
            with suppress_warnings(MUDATA_WARNING_PATTERN):
                return Source(path, open_backed(path))
        absolute_path = path.resolve() if path.is_dir() else path.absolute()
        return replace(_open_path(absolute_path), path=path)
