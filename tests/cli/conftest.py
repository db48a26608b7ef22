"""Fixtures for the command's tests. Those that need UMAP are in `tests/test_workflows.py`."""

import pytest

from totalvi.cli import main


@pytest.fixture
def run_command():
    """A function that runs `totalvi run --quiet` with `arguments`, and returns the exit status."""
    return lambda *arguments: main(["run", *map(str, arguments), "--quiet"])


@pytest.fixture
def read_files():
    """A function that returns the content of every file under `directory`, by path."""
    return lambda directory: {
        path: path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }
