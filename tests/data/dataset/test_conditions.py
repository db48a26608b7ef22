"""Conditions on `obs` that compare text with numbers."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

from totalvi.data.dataset._conditions import evaluate_condition

OBS = pd.DataFrame(
    {
        "leiden": pd.Categorical(["0", "1", "2", "10"]),
        "run id": [0, 1, 1, 10],
        "label": ["0", "B|T", "B", "1"],
        "is_doublet": ["True", "False", "False", "False"],
    },
    list("abcd"),
)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("leiden != 0", "bcd"),
        ("leiden != '0'", "bcd"),
        ("1.0 == leiden", "b"),
        ("leiden in [0, '2']", "ac"),
        ("leiden not in (0, 2)", "bd"),
        ("leiden.isin([0, 10])", "ad"),
        ("0 < leiden < 3", "bc"),
        ("`run id` == '1'", "bc"),
        ("`run id` in ['0', '10']", "ad"),
        ("`run id` == leiden", "abd"),
        ("label != 0", "bcd"),
        ("label in [1, 'B']", "cd"),
        ("label == 'B|T' | leiden > 2 & ~(`run id` == 0)", "bd"),
        ("is_doublet == False", "bcd"),
    ],
)
def test_condition_compares_text_with_numbers(condition, expected):
    assert "".join(evaluate_condition(AnnData(obs=OBS), OBS.index, condition)) == expected


@pytest.mark.parametrize("condition", ["cell_type != 0", "age != 'old'"])
def test_incomparable_operands_raise(condition):
    adata = AnnData(obs=OBS.assign(cell_type=list("BBTT"), age=np.arange(4)))
    with pytest.raises(ValueError, match="compares a number with the text"):
        evaluate_condition(adata, OBS.index, condition)
