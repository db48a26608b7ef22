"""Thread-local suppression of dependencies' warnings and log records."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

MUDATA_WARNING_PATTERN = "var_names are not unique|Cannot join columns"
"""The warnings of mudata about a gene and a protein that share a name."""


class _ContextCategory(type):
    """Metaclass of a category that matches warnings only inside its `suppress_warnings` block."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any(
            rule.category is cls and issubclass(subclass, rule.warning_type)
            for rule in _ACTIVE_RULES.get()
        )


class _Rule(NamedTuple):
    category: type
    warning_type: type[Warning]
    logger: str | None
    level: int

    def covers_logger(self, name: str) -> bool:
        return self.logger is not None and f"{name}.".startswith(f"{self.logger}.")


_ACTIVE_RULES: ContextVar[tuple[_Rule, ...]] = ContextVar("active_rules", default=())


def _filter_record(record: logging.LogRecord) -> bool:
    return not any(
        record.levelno < rule.level and rule.covers_logger(record.name)
        for rule in _ACTIVE_RULES.get()
    )


def _remove_warning_filter(category: type, original_filters: list[tuple[object, ...]]) -> None:
    # `catch_warnings` in another thread may have replaced the list with a copy.
    for filters in (original_filters, warnings.filters):
        for entry in [entry for entry in filters if entry[2] is category]:
            with suppress(ValueError):
                filters.remove(entry)  # type: ignore[union-attr, attr-defined, unused-ignore]


@contextmanager
def suppress_warnings(
    warning: str | type[Warning] | None = None,
    *,
    logger: str | None = None,
    level: int = logging.WARNING,
) -> Iterator[None]:
    """Ignore warnings of the type `warning`, and the records of `logger` below `level`.

    For a dependency without warning types, `warning` is a pattern for the start of the message.
    Only the calling thread is affected. Logger levels and `warnings.catch_warnings` are not used,
    because both restore process-wide state, which overlapping blocks would restore out of order.
    """
    category = _ContextCategory("SuppressedWarning", (Warning,), {})
    pattern, warning_type = (warning, Warning) if isinstance(warning, str) else ("", warning)
    rule = _Rule(category, warning_type or Warning, logger, level)
    with ExitStack() as stack:
        stack.callback(_ACTIVE_RULES.reset, _ACTIVE_RULES.set((*_ACTIVE_RULES.get(), rule)))
        if logger is not None:
            # A logger's filters do not apply to the records of its descendants.
            for name in filter(rule.covers_logger, [logger, *logging.root.manager.loggerDict]):
                logging.getLogger(name).addFilter(_filter_record)
        if warning is not None:
            warnings.filterwarnings("ignore", pattern, category)  # type: ignore[arg-type]
            stack.callback(_remove_warning_filter, category, warnings.filters)  # type: ignore[arg-type]
        yield
