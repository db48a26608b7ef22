"""Finding the count matrix of one run in a directory."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from totalvi._utils.hints import format_protein_argument
from totalvi._utils.names import format_names
from totalvi.io.formats._matrix_market import MATRIX_FILE, NAMES_FILE

logger = logging.getLogger(__name__)

_SINGLE_FILE_MATRIX = re.compile(
    r".*((?<!probe_)bc_matri(x|ces)(_h5)?\.h5|\.h5ad|\.h5mu"
    r"|MolsPerCell(_Unfiltered)?(\.csv(\.gz)?|_MEX\.zip))",
    re.IGNORECASE,
)
_METADATA_FILE = re.compile(
    r".*(aggregation|Sample_Tag_Calls|isotype_normalization_factors)\.csv(\.gz)?", re.IGNORECASE
)
_UNFILTERED_NAME = re.compile(r"raw_(feature|gene)_bc|(molspercell|counts|dge)_unfiltered", re.I)
_PER_SAMPLE_DIRECTORY = "per_sample_outs"
_MAX_DEPTH = 6


class RunFiles(NamedTuple):
    """The matrices of one run."""

    cells: Path
    raw: Path | None = None
    """The matrix of all barcodes."""
    samples: tuple[Path, ...] = ()
    """The filtered matrix of each sample of ``cellranger multi``."""


def _is_matrix(name: str) -> bool:
    return bool(MATRIX_FILE.fullmatch(name) or _SINGLE_FILE_MATRIX.fullmatch(name))


def is_pipeline_file(name: str) -> bool:
    """Return whether `name` is that of a count matrix, or of a file that annotates one."""
    return _is_matrix(name) or bool(NAMES_FILE.fullmatch(name) or _METADATA_FILE.fullmatch(name))


def get_matrix_path(file: Path) -> Path:
    """Return the path that identifies a matrix: its directory, if the file name is fixed."""
    is_fixed = re.match(r"(matrix|count_matrix|DGE)\.mtx", file.name, re.IGNORECASE)
    return file.parent if is_fixed else file.with_suffix("")


def has_unfiltered_name(file: Path) -> bool:
    """Return whether `file` has a pipeline's name for all barcodes. A bare "raw" is ambiguous."""
    name = file.parent.name if file.name.startswith("cells_x_") else get_matrix_path(file).name
    return bool(_UNFILTERED_NAME.search(name))


def _is_raw(file: Path) -> bool:
    is_starsolo_raw = file.parent.name.casefold() == "raw" and get_matrix_path(file) == file.parent
    return has_unfiltered_name(file) or is_starsolo_raw


def get_sample_directory(file: Path) -> Path | None:
    """Return the ``per_sample_outs/SAMPLE`` directory that contains the matrix `file`, if any."""
    parents = get_matrix_path(file).parents[:2]
    return next((path for path in parents if path.parent.name == _PER_SAMPLE_DIRECTORY), None)


def _list_matrices(directory: Path) -> list[Path]:
    """List the matrices under `directory`, with an .h5 file in preference to its MEX copy."""
    files = [
        file
        for depth in range(_MAX_DEPTH)
        for file in sorted(directory.glob("*/" * depth + "[!.]*"))
        if _is_matrix(file.name)
        and not (file.parent.name == "read_count" and depth)  # CITE-seq-Count's reads, not UMIs.
    ]
    return sorted({get_matrix_path(file): file for file in reversed(files)}.values())


def _select_raw(cells: Path, matrices: list[Path]) -> Path | None:
    raw = [file for file in matrices if _is_raw(file) and file != cells]
    run_raw = [file for file in raw if get_sample_directory(file) is None]
    directory = get_matrix_path(cells).parent
    adjacent_raw = [file for file in raw if get_matrix_path(file).parent == directory]
    # A sample's raw matrix has only its assigned barcodes. With Flex, which assigns them by probe
    # barcode, these include the sample's empty droplets.
    is_flex = any(directory.glob("*probe_bc_matrix.h5"))
    for candidates in (adjacent_raw, run_raw) if is_flex else (run_raw, adjacent_raw):
        if len(candidates) == 1:
            return candidates[0]
    if raw:
        logger.warning(
            "No empty droplets are read: any of %s could be the raw matrix of %s.",
            *(format_names(raw), cells.name),
        )
    return None


def find_run_files(directory: Path) -> RunFiles:
    """Select the filtered matrix under the absolute path `directory`, and its raw matrix."""
    matrices = _list_matrices(directory)
    candidates = [file for file in matrices if not _is_raw(file)] or matrices
    # cellranger multi 10 writes all cells to `outs`, and each sample's cells again below it.
    run_directories = {get_matrix_path(file).parent for file in candidates}
    candidates = [
        file
        for file in candidates
        if not ((sample := get_sample_directory(file)) and sample.parents[1] in run_directories)
    ]
    if len(candidates) > 1:
        relative_paths = (file.relative_to(directory) for file in candidates)
        raise ValueError(
            f"The directory contains several matrices: {format_names(relative_paths)}. Pass the "
            "path of one, and pass a separate protein matrix as `protein`."
        )
    if not candidates:
        names = sorted(file.name for file in directory.glob("[!.]*"))
        raise ValueError(
            "The directory contains no count matrix in a pipeline's format; its files are "
            f"{format_names(names)}. For text tables, pass the path of the RNA file, and the "
            f"protein file {format_protein_argument()}."
        )
    cells = candidates[0]
    if _is_raw(cells):
        return RunFiles(cells)
    if sample_directory := get_sample_directory(cells):
        matrices = _list_matrices(sample_directory.parents[1])
    samples = (file for file in matrices if get_sample_directory(file) and not _is_raw(file))
    return RunFiles(
        cells,
        _select_raw(cells, matrices),
        tuple(file for file in samples if "feature_bc_matrix" in get_matrix_path(file).name),
    )
