"""totalVI for CITE-seq: an independent implementation of Gayoso, Steier et al. (2021)."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from totalvi._utils.log_handler import configure_logger as _configure_logger

if TYPE_CHECKING:
    from totalvi import datasets, io, metrics, pl, pp, tl
    from totalvi._report import report
    from totalvi.model import TOTALVI

__all__ = ["TOTALVI", "datasets", "io", "metrics", "pl", "pp", "report", "tl"]
__version__ = version("totalvi")

_configure_logger()


def __getattr__(name: str) -> Any:
    # Importing scvi-tools takes seconds, so nothing is imported before it is used.
    if name == "TOTALVI":
        return import_module("totalvi.model").TOTALVI
    if name == "report":
        return import_module("totalvi._report").report
    if name in __all__:
        return import_module(f"totalvi.{name}")
    raise AttributeError(f"module 'totalvi' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
