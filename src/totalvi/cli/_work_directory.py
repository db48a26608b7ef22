"""The intermediate files of a run, from which the same command resumes."""

import json
import os
import shutil
from argparse import Namespace
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import totalvi as tv
from totalvi._utils.files import write_atomically

MODEL_DIRECTORY_PREFIX = "totalvi-model-"
_DIRECTORY_NAME, _MANIFEST_NAME = ".totalvi-work", "manifest.json"
_GENERATED_PREFIXES = (_DIRECTORY_NAME, MODEL_DIRECTORY_PREFIX, ".unfinished-")
_IGNORED_ARGUMENTS = ("out", "overwrite", "quiet", "traceback")


def _get_file_signature(path: Path) -> list[Any]:
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns]


def _iterate_files(path: Path, excluded_paths: Collection[Path]) -> Iterator[Path]:
    """Yield `path` or the files under it, which may include the output directory."""
    if path.is_file():
        yield path
    visited_directories = set()
    for directory, subdirectories, names in path.walk(follow_symlinks=True):
        if directory.resolve() in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(directory.resolve())
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith(_GENERATED_PREFIXES)
        )
        for file in (directory / name for name in sorted(names)):
            if os.path.isfile(file) and file.resolve() not in excluded_paths:  # noqa: PTH113
                yield file


class WorkDirectory:
    """A directory under `--out`, created on first use, that is valid for one run signature."""

    def __init__(
        self, arguments: Namespace, input_paths: list[Path], output_paths: Collection[Path]
    ) -> None:
        self.path: Path = arguments.out / _DIRECTORY_NAME
        for path in input_paths:
            if path.resolve().is_relative_to(self.path.resolve()):
                raise ValueError(
                    f"The input {path} is in the work directory {self.path}, which the run "
                    "deletes. Move it, or choose another --out."
                )
        excluded_paths = {path.resolve() for path in output_paths}
        signature = {
            "version": tv.__version__,
            "arguments": {
                name: str(value)
                for name, value in vars(arguments).items()
                if name not in _IGNORED_ARGUMENTS
            },
            "inputs": [
                _get_file_signature(file)
                for path in input_paths
                for file in _iterate_files(path, excluded_paths)
            ],
        }
        self._manifest: dict[str, Any] = {"signature": signature}
        self._is_initialized = False
        self._has_new_parent = not os.path.lexists(arguments.out)
        with suppress(OSError, ValueError):
            manifest = json.loads((self.path / _MANIFEST_NAME).read_bytes())
            if manifest.get("signature") == signature:
                self._manifest, self._is_initialized = manifest, True

    def _write_manifest(self) -> None:
        with write_atomically(self.path / _MANIFEST_NAME) as temporary_path:
            temporary_path.write_text(json.dumps(self._manifest), encoding="utf-8")

    def _initialize(self) -> None:
        """Replace the files of a run with another signature by this run's manifest."""
        if not self._is_initialized:
            if self.path.exists():
                (self.path / _MANIFEST_NAME).unlink(missing_ok=True)
                shutil.rmtree(self.path)
            self._write_manifest()
            self._is_initialized = True

    def has_file(self, name: str) -> bool:
        """Return whether a run with this signature has written the file `name`."""
        return self._is_initialized and (self.path / name).exists()

    def prepare_path(self, name: str) -> Path:
        """Return the path of the file `name`, and create the directory if necessary."""
        self._initialize()
        return self.path / name

    def record_model(self, path: Path) -> None:
        """Record that this run saved the model file `path`, so that it may replace the file."""
        self._initialize()
        self._manifest["model"] = _get_file_signature(path)
        self._write_manifest()

    def find_model(self) -> Path | None:
        """Return the resolved path from `record_model`, if the file is unchanged."""
        signature = self._manifest.get("model")
        if signature and (path := Path(signature[0])).is_file():
            # The manifest in a copy of `--out` names a model outside that copy.
            is_in_output = path.parent.parent == self.path.parent.resolve()
            return path if is_in_output and _get_file_signature(path) == signature else None
        return None

    def record_temporary_directories(self, directories: Collection[Path]) -> None:
        """Record the directories of `replace_files`, and delete those that a killed run left."""
        for name in self._manifest.get("temporary_directories", ()):
            for path in (directory.with_name(name) for directory in directories):
                if not any(path.glob("*.backup")):  # A backup is an earlier result.
                    shutil.rmtree(path, ignore_errors=True)
        self._initialize()
        self._manifest["temporary_directories"] = [directory.name for directory in directories]
        self._write_manifest()

    def remove(self) -> None:
        """Delete the directory. Windows and NFS may retain files that are open."""
        with suppress(OSError):
            (self.path / _MANIFEST_NAME).unlink()
        shutil.rmtree(self.path, ignore_errors=True)

    def remove_if_unused(self) -> None:
        """Delete the directory, and an empty new `--out`, if there is nothing to resume from."""
        with suppress(OSError):
            is_empty = [path.name for path in self.path.iterdir()] == [_MANIFEST_NAME]
            if self._is_initialized and is_empty and "model" not in self._manifest:
                self.remove()
                if self._has_new_parent:
                    self.path.parent.rmdir()
