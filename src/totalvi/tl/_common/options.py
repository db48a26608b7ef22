"""Distribution of a tool's keyword arguments among the functions that it calls."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from totalvi._utils.names import check_choice
from totalvi.model import TOTALVI, translate_scvi_arguments
from totalvi.train import TRAINER_ARGUMENTS


def _get_optional_parameters(function: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name for parameter in parameters if parameter.default is not parameter.empty}


def split_kwargs(
    options: Mapping[str, Any], *functions: Callable[..., Any]
) -> list[dict[str, Any]]:
    """Return the `options` of each of `functions`, then of `train`. Raise for unknown names."""
    accepted_names = [
        *map(_get_optional_parameters, functions),
        _get_optional_parameters(TOTALVI.train) | TRAINER_ARGUMENTS,
    ]
    options = translate_scvi_arguments(options, set().union(*accepted_names))
    for name in options:
        check_choice(name, sorted(set().union(*accepted_names)), description="argument")
    return [{name: options[name] for name in options.keys() & names} for names in accepted_names]
