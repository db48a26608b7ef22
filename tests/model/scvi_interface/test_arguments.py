import inspect

import pytest
import scvi

import totalvi as tv
from totalvi import TOTALVI
from totalvi.model.scvi_interface._arguments import _NESTED_ARGUMENTS, _UNSUPPORTED_ARGUMENTS


def test_scvi_arguments_are_accepted_or_have_hints():
    for name, scvi_method in inspect.getmembers(scvi.model.TOTALVI, inspect.isroutine):
        method = getattr(TOTALVI, name, None)
        if getattr(method, "__name__", "") == "raise_unsupported":
            continue
        if (name[0] != "_" or name == "__init__") and method and "totalvi." in method.__module__:
            scvi_parameters = inspect.signature(scvi_method).parameters.values()
            scvi_names = {
                parameter.name
                for parameter in scvi_parameters
                if parameter.kind is not parameter.VAR_KEYWORD
            }
            missing_names = scvi_names - set(inspect.signature(method).parameters)
            assert missing_names <= {*_UNSUPPORTED_ARGUMENTS, *_NESTED_ARGUMENTS}, name
            assert not missing_names or hasattr(method, "__wrapped__") or name == "get_var_names"


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"panel_key": "panel"}, "protein_mask_key"),
        ({"use_batch_norm": "both"}, "recipe"),
        ({"plan_kwargs": {"weight_decay": 1e-3}}, "priors"),
        ({"plan_kwargs": {"optimizer": "AdamW"}}, "arguments of `train`"),
    ],
)
def test_unsupported_argument_raises_with_hint(mdata, options, hint):
    with pytest.raises(TypeError, match=hint):
        tv.tl.fit(mdata, **options)


def test_nested_arguments_are_applied(mdata):
    nested_options = {"plan_kwargs": {"lr": 1e-5}, "datasplitter_kwargs": {"train_size": 0.5}}
    model = tv.tl.fit(mdata, max_epochs=2, **nested_options)
    assert len(model.train_indices) == 120
    assert model.history["learning_rate"].max(axis=None) <= 1e-5


@pytest.mark.parametrize(
    "name",
    [
        "convert_legacy_save",
        "register_manager",
        "update_setup_method_args",
    ],
)
def test_unsupported_inherited_method_raises(model, name):
    with pytest.raises(NotImplementedError, match="not supported"):
        getattr(model, name)("input_directory", "output_directory")
