from contextlib import contextmanager

import pytest


@pytest.fixture
def limit_file_size():
    """A context manager in which writes beyond `byte_count` bytes fail with `EFBIG`."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def set_limit(byte_count):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return set_limit
