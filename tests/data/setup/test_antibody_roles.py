"""Isotype controls and hashtags, in each form that users declare them."""

import numpy as np
import pandas as pd
import pytest
from helpers import convert_to_anndata, create_model, fit_model, make_mudata

import totalvi as tv

PROTEINS = [f"protein{number}" for number in range(1, 8)]
CONTROL_BY_ANTIBODY = {"protein1": "isotype1", "protein2": "isotype1", "protein3": None}
IS_CONTROL = pd.Series([False] * 7 + [True], [*PROTEINS, "isotype1"])


@pytest.fixture
def annotated_mdata(mdata):
    mdata["prot"].var = pd.DataFrame(index=mdata["prot"].var_names)
    mdata["prot"].var_names = IS_CONTROL.index
    return make_mudata(mdata["rna"], mdata["prot"])


@pytest.mark.parametrize(
    "argument",
    [
        CONTROL_BY_ANTIBODY,
        pd.Series(CONTROL_BY_ANTIBODY),
        IS_CONTROL[::-1],
        IS_CONTROL.astype(int),
        IS_CONTROL.to_dict(),
        IS_CONTROL.to_numpy(),
        IS_CONTROL.tolist(),
        pd.Series(["isotype1"]),
        {"isotype1"},
    ],
)
def test_isotype_controls_accepts_mappings_and_masks(annotated_mdata, argument):
    assert create_model(annotated_mdata, {"isotype_controls": argument}).setup.isotype_controls == [
        "isotype1"
    ]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ({"isotype1": "protein1"}, "maps the control 'isotype1'"),
        ({"protein1": "IgG1"}, "Unknown names in `isotype_controls`: 'IgG1'"),
        ([True, False], "mask of 2 values for 8"),
    ],
)
def test_invalid_isotype_controls_raise(annotated_mdata, argument, message):
    with pytest.raises(ValueError, match=message):
        tv.TOTALVI.setup_mudata(annotated_mdata, isotype_controls=argument)


@pytest.mark.parametrize("convert", [lambda mdata: mdata, convert_to_anndata])
@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (None, ["Hashtag_1"]),
        ([False, True] + [False] * 6, ["protein2"]),
        (["", "TRUE"] + ["FALSE"] * 6, ["Hashtag_1", "protein2"]),
    ],
)
def test_setup_excludes_hashtags(annotated_mdata, convert, column, expected, caplog):
    annotated_mdata["prot"].var_names = names = pd.Index(["Hashtag_1", *IS_CONTROL.index[1:]])
    if column is not None:
        annotated_mdata["prot"].var["hashtag"] = column
    assert create_model(convert(annotated_mdata)).schema.proteins == names.drop(expected).tolist()
    assert f"Excluded the hashtags {expected[0]!r}" in caplog.text


def test_hashtags_are_nan_in_results_and_retained_by_saved_models(annotated_mdata, tmp_path):
    fit_model(annotated_mdata, max_epochs=1).save(tmp_path)
    annotated_mdata["prot"].var["hashtag"] = np.arange(8) == 0
    assert tv.TOTALVI.load(
        tmp_path, annotated_mdata
    ).get_protein_foreground_probability().shape == (240, 8)
    model = fit_model(annotated_mdata, max_epochs=1)
    tv.tl.denoise(model)
    tv.tl.impute(model, annotated_mdata, interval=None)
    for layer in ("denoised", "imputed"):
        assert np.isnan(annotated_mdata["prot"].layers[layer]).mean(0).tolist() == [1] + [0] * 7
