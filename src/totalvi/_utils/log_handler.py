"""The package's logger: progress at INFO, problems at WARNING, and details at DEBUG."""

import logging
import sys


class _FallbackHandler(logging.Handler):
    """Write to `sys.stderr` if the program has configured no handler.

    `logging.lastResort` does the same, but only from the level WARNING.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger("totalvi").handlers == [self] and not logging.root.handlers:
            logging.StreamHandler(sys.stderr).emit(record)


def configure_logger() -> None:
    """Add the fallback handler, and set the level to INFO unless the program has set one."""
    logger = logging.getLogger("totalvi")
    logger.setLevel(logger.level or logging.INFO)
    logger.addHandler(_FallbackHandler())
