"""Blocks that overlap in two threads affect only their own thread, and leave no state."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from totalvi._utils.warning_filters import suppress_warnings


def test_suppress_warnings_is_thread_local(caplog):
    logger, expected_filters = (
        logging.getLogger("totalvi.data.dataset._reader"),
        list(warnings.filters),
    )
    blocks = [suppress_warnings("routine", logger="totalvi", level=logging.ERROR) for _ in range(2)]
    with ThreadPoolExecutor(1) as worker:
        worker.submit(blocks[0].__enter__).result()
        logger.warning("before")
        with pytest.raises(UserWarning, match="routine"):
            warnings.warn("routine", stacklevel=1)
        with blocks[1]:
            worker.submit(blocks[0].__exit__, None, None, None).result()
            logger.warning("suppressed")
            warnings.warn("routine", stacklevel=1)
    logger.warning("after")
    assert caplog.messages == ["before", "after"]
    assert warnings.filters == expected_filters
