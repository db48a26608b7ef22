"""Atomic file writes, and the check that an output is not an input."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path


def find_input_alias(path: Path, input_paths: Iterable[Path]) -> Path | None:
    """Return the input that is the same file as `path`, through any symbolic or hard link.

    Every file under a directory in `input_paths` counts as an input.
    """
    if not path.exists():
        return None
    output_status, pending_paths = path.stat(), list(input_paths)
    visited_directories = set()
    while pending_paths:
        input_path = pending_paths.pop()
        try:
            status = input_path.stat()
            if os.path.samestat(status, output_status):
                return input_path
            if input_path.is_dir() and (status.st_dev, status.st_ino) not in visited_directories:
                visited_directories.add((status.st_dev, status.st_ino))
                pending_paths.extend(input_path.iterdir())
        except OSError:  # A dangling link or an unreadable directory supplies no data.
            continue
    return None


def check_not_input(path: Path, input_paths: Iterable[Path], *, argument: str = "`path`") -> None:
    """Raise a `ValueError` if `path` is an input. `argument` is its name in the message."""
    if (input_path := find_input_alias(path, input_paths)) is not None:
        raise ValueError(
            f"The input {input_path} would be overwritten by the output {path}. "
            f"Choose another {argument}, outside any input directory."
        )


@contextmanager
def translate_disk_full_error(location: object, hint: str) -> Iterator[None]:
    """Reword the `OSError` of a full disk, an exceeded quota or a file size limit."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"Insufficient disk space for {location}. {hint}"
            raise OSError(error.errno, message) from error
        raise


def _commit_files(temporary_paths: Mapping[Path, Path]) -> None:
    """Rename the temporary files to their destinations, and undo all renames if one fails."""
    for temporary_path in filter(Path.exists, temporary_paths.values()):
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
    *other_paths, last_path = temporary_paths
    with ExitStack() as rollback:
        for path in other_paths:
            temporary_path = temporary_paths[path]
            backup_path = temporary_path.with_name(f"{path.name}.backup")
            for source, destination in ((path, backup_path), (temporary_path, path)):
                if os.path.lexists(source):
                    source.replace(destination)
                    rollback.callback(destination.replace, source)
        temporary_paths[last_path].replace(last_path)
        rollback.pop_all()


@contextmanager
def replace_files(paths: Sequence[Path]) -> Iterator[dict[Path, Path]]:
    """Yield a temporary path for each of `paths`. All are replaced if the block succeeds, or none.

    A path whose temporary file the block does not write is deleted. The last path must be
    written; it is replaced last, by one rename, so it exists even if the process is killed.
    """
    for path in paths:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a directory. Move it, or choose another path.")
    location = os.path.commonpath([path.absolute() for path in paths])
    hint = "Nothing was replaced. Free disk space, or choose another path."
    with translate_disk_full_error(location, hint), ExitStack() as stack:
        temporary_directories = {}
        for directory in {path.parent for path in paths}:
            directory.mkdir(parents=True, exist_ok=True)
            temporary_directory = tempfile.TemporaryDirectory(prefix=".unfinished-", dir=directory)
            temporary_directories[directory] = Path(stack.enter_context(temporary_directory))
        temporary_paths = {path: temporary_directories[path.parent] / path.name for path in paths}
        yield temporary_paths
        _commit_files(temporary_paths)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds."""
    with replace_files([path]) as temporary_paths:
        yield temporary_paths[path]


def check_free_space(path: Path, byte_count: int) -> None:
    """Raise an `OSError` if the file system of `path` has fewer than `byte_count` bytes free."""
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise OSError(
            errno.ENOSPC,
            f"Insufficient disk space for {path}: it requires {byte_count / 1e9:.2g} GB, and "
            f"{free_bytes / 1e9:.2g} GB is free. Free disk space, or choose another path.",
        )
