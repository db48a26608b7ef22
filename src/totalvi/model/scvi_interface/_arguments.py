"""Handling of the arguments and methods of `scvi.model.TOTALVI` that this package lacks."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

_QUERY_ENCODER_HINT = "A query always trains its own encoder, and does not modify the reference."
_ARCHITECTURE_HINT = (
    "Set the architecture with `n_hidden`, `n_layers_decoder`, `dropout_rate` or `recipe`."
)
_DATA_LOADING_HINT = "Pass the AnnData or MuData, which may be backed, and `indices`."
_BACKGROUND_PRIOR_HINT = (
    "Pass `ambient` or `background_prior` to the setup method; by default the prior is learned "
    "from the cells."
)

# For each argument, the values that match this package's behavior, and the hint for other values.
_UNSUPPORTED_ARGUMENTS: dict[str, tuple[list[Any], str]] = {
    "panel_key": ([None], "Mark unmeasured proteins as NaN, or with `protein_mask_key`."),
    "size_factor_key": ([None], "The library size is inferred, or `use_observed_lib_size=True`."),
    "empirical_protein_background_prior": ([None, True], _BACKGROUND_PRIOR_HINT),
    "protein_background_prior_mean": ([None], _BACKGROUND_PRIOR_HINT),
    "protein_background_prior_scale": ([None], _BACKGROUND_PRIOR_HINT),
    "use_layer_norm": (["both"], _ARCHITECTURE_HINT),
    "use_batch_norm": (["none"], _ARCHITECTURE_HINT),
    "n_layers_encoder": ([2], _ARCHITECTURE_HINT),
    "encode_covariates": ([True], "The encoder always receives the batch and the covariates."),
    "dropout_rate_encoder": ([], "Use `dropout_rate`."),
    "dropout_rate_decoder": ([], "Use `dropout_rate`."),
    "include_protein_efficiency": ([True], "Protein is always on the count scale of its batch."),
    "weight_decay": ([0], "The default recipe has priors on its weights; a query has none."),
    "use_gpu": ([], "Use `accelerator`."),
    "early_stopping_patience": ([45], "Set the length of the fit with `max_epochs`."),
    "inplace_subset_query_vars": ([False], "Omit it: extra genes are ignored."),
    "unfrozen": (
        [False],
        f"{_QUERY_ENCODER_HINT} To train all weights, concatenate the data and use `tl.fit`.",
    ),
    "transfer_batch": ([True], _QUERY_ENCODER_HINT),
    "freeze_dropout": ([False, True], _QUERY_ENCODER_HINT),
    "freeze_expression": ([True], _QUERY_ENCODER_HINT),
    "freeze_decoder_first_layer": ([True], _QUERY_ENCODER_HINT),
    "freeze_batchnorm_encoder": ([True], _QUERY_ENCODER_HINT),
    "freeze_batchnorm_decoder": ([False, True], _QUERY_ENCODER_HINT),
    "freeze_classifier": ([True], _QUERY_ENCODER_HINT),
    "extend_categories": ([False], "Map new batches and categories with `load_query_data`."),
    "dataloader": ([None], _DATA_LOADING_HINT),
    "data_loader_kwargs": ([None, {}], _DATA_LOADING_HINT),
    "datamodule": ([None], _DATA_LOADING_HINT),
    "registry": ([None], _DATA_LOADING_HINT),
    "backup_url": ([None], "Download the model's directory first, for example with pooch."),
    "allowed_classes_names_list": ([None], "Omit it: loading unpickles nothing."),
    "save_kwargs": ([None, {}], "Omit it: the file is a NumPy archive."),
    "legacy_mudata_format": ([False], "Omit it: features are matched by name."),
    "weights": ([None, "uniform"], "Omit it: all cells have equal weight."),
    "filter_outlier_cells": ([False], "Remove outliers first, or choose cells with `idx1`."),
}
_NESTED_ARGUMENTS = ("plan_kwargs", "datasplitter_kwargs")
_RENAMED_ARGUMENTS = {"scale_adversarial_loss": "adversarial_weight"}


def translate_scvi_arguments(options: Mapping[str, Any], parameter_names: Any) -> dict[str, Any]:
    """Flatten and rename scvi-tools' `options`, and raise `TypeError` for an unsupported value.

    Options in `parameter_names` are returned unchanged.
    """
    flattened = {name: value for name, value in options.items() if name not in _NESTED_ARGUMENTS}
    for group in _NESTED_ARGUMENTS:
        for name, value in (options.get(group) or {}).items():
            if name in _RENAMED_ARGUMENTS and value == "auto":
                continue
            name = _RENAMED_ARGUMENTS.get(name, name)
            if name not in {*parameter_names, *_UNSUPPORTED_ARGUMENTS} or name in flattened:
                raise TypeError(
                    f"`{group}` has {name!r}, which is given twice or not supported. Use the "
                    "arguments of `train`, such as `lr`, `n_epochs_kl_warmup` and `train_size`."
                )
            flattened[name] = value
    for name in (flattened.keys() & _UNSUPPORTED_ARGUMENTS.keys()).difference(parameter_names):
        accepted_values, hint = _UNSUPPORTED_ARGUMENTS[name]
        value = flattened.pop(name)
        if flattened.get("recipe") == "paper" and hint is _ARCHITECTURE_HINT:
            accepted_values = []
        if not (isinstance(value, str | int | float | dict | None) and value in accepted_values):
            raise TypeError(f"scvi-tools' `{name}={value!r:.30}` is not supported. {hint}")
    return flattened


def create_unsupported_method(hint: str) -> Any:
    """Return a replacement for an inherited method, which raises an error with `hint`."""

    def raise_unsupported(*_: Any, **__: Any) -> NoReturn:
        """Not supported."""
        raise NotImplementedError(f"This method of scvi-tools is not supported. {hint}")

    return staticmethod(raise_unsupported)


def accept_scvi_arguments[Function: Callable[..., Any]](method: Function) -> Function:
    """Decorate `method` to accept the keyword arguments of scvi-tools' tutorials."""
    parameter_names = set(inspect.signature(method).parameters)

    @functools.wraps(method)
    def call_with_translated_arguments(*args: Any, **options: Any) -> Any:
        return method(*args, **translate_scvi_arguments(options, parameter_names))

    return call_with_translated_arguments  # type: ignore[return-value]
