"""Extracting files from tar and zip archives, within the size limit."""

import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from totalvi._utils.limits import check_size
from totalvi._utils.names import format_names

ARCHIVE = re.compile(r"(.*)\.(tar(\.(gz|bz2|xz))?|tgz|zip)", re.IGNORECASE)
_MIN_SIZE_FOR_RATIO = 10**9
_MAX_COMPRESSION_RATIO = 100


def _select_members(
    sizes: dict[str, int], is_required: Callable[[str], bool], output_directory: Path
) -> list[str]:
    names = [name for name in sizes if is_required(Path(name).name)]
    if not names:
        raise ValueError(
            "The archive contains no count matrix in a pipeline's format; its files are "
            f"{format_names(sizes)}. Extract it, and pass the paths of the files."
        )
    size, free_size = sum(map(sizes.__getitem__, names)), shutil.disk_usage(output_directory).free
    if size > free_size:
        raise ValueError(
            f"The extracted matrices require {size / 1e9:,.1f} GB, and the temporary directory has "
            f"{free_size / 1e9:,.1f} GB free. Set TMPDIR to a directory on a larger disk."
        )
    return names


def _extract_zip(path: Path, is_required: Callable[[str], bool], output_directory: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
        check_size(sum(sizes.values()), "bytes", location="The extracted archive")
        names = _select_members(sizes, is_required, output_directory)
        try:
            archive.extractall(output_directory, names)
        except RuntimeError as error:  # Encryption, or a compression method that Python lacks.
            raise ValueError(f"{error}. Extract the archive, and pass the directory.") from error


def _extract_tar(path: Path, is_required: Callable[[str], bool], output_directory: Path) -> None:
    with path.open("rb") as file, tarfile.open(fileobj=file) as archive:
        members, total_size = {}, 0
        # A tar has no index: reaching a header decompresses all members before it. The ratio
        # limit rejects a small, highly compressed archive before minutes are spent on that.
        for member in archive:
            total_size += member.size
            check_size(total_size, "bytes", location=f"The archive up to {member.name!r}")
            ratio = max(total_size / path.stat().st_size, member.offset / file.tell())
            if total_size > _MIN_SIZE_FOR_RATIO and ratio > _MAX_COMPRESSION_RATIO:
                raise ValueError(
                    f"The archive expands to at least {total_size / 1e9:,.1f} GB, at a compression "
                    f"ratio of {ratio:,.0f}; above {_MIN_SIZE_FOR_RATIO / 1e9:.0f} GB the limit is "
                    f"{_MAX_COMPRESSION_RATIO}. Extract the count matrix, and pass its directory."
                )
            if member.isfile():
                members[member.name] = member
        sizes = {name: member.size for name, member in members.items()}
        names = _select_members(sizes, is_required, output_directory)
        archive.extractall(output_directory, [members[name] for name in names], filter="data")


def extract_archive(path: Path, is_required: Callable[[str], bool], parent: Path) -> Path:
    """Extract the files whose name `is_required` into `parent`, under the archive's name."""
    output_directory = parent / (ARCHIVE.sub(r"\1", path.name).strip(".") or "archive")
    output_directory.mkdir()
    extract = _extract_zip if path.suffix.lower() == ".zip" else _extract_tar
    extract(path, is_required, output_directory)
    return output_directory
