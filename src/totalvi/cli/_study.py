"""The tests between conditions of `totalvi run`."""

import logging
from argparse import Namespace
from typing import Any

import pandas as pd
from mudata import MuData

import totalvi as tv
from totalvi._utils.exceptions import NothingTestedError
from totalvi.data import keys
from totalvi.data.dataset import read_groups
from totalvi.tl._common.design import read_comparisons

logger = logging.getLogger(__name__)


def _get_design_arguments(arguments: Namespace) -> dict[str, Any]:
    names = "condition_key", "donor_key", "case", "control", "covariate_keys"
    return {name: getattr(arguments, name) for name in names}


def _get_sample_key(mdata: MuData, batch_key: str | None) -> str | None:
    return keys.SAMPLE if keys.SAMPLE in mdata.obs else batch_key


def check_design(arguments: Namespace, mdata: MuData, batch_key: str | None) -> None:
    """Raise before the fit if the design allows no test."""
    cells = mdata.obs_names
    if arguments.groupby is not None:
        read_groups(mdata, arguments.groupby, cells)
    if arguments.condition_key is not None:
        design = _get_design_arguments(arguments)
        sample_key = _get_sample_key(mdata, batch_key)
        read_comparisons(mdata, cells, sample_key=sample_key, batch_index=None, **design)


def compare_study(
    arguments: Namespace, model: "tv.TOTALVI", mdata: MuData, groupby: str
) -> dict[str, pd.DataFrame]:
    """Return the tables ``conditions`` and ``abundance``, as far as the groups allow them."""
    batch_key, tables = model.setup.batch_key, {}
    options: dict[str, Any] = _get_design_arguments(arguments) | {"groupby": groupby}
    options["sample_key"] = _get_sample_key(mdata, batch_key)
    tests = {
        "conditions": lambda: tv.tl.compare_conditions(model, **options),
        "abundance": lambda: tv.tl.differential_abundance(mdata, batch_key=batch_key, **options),
    }
    for name, test in tests.items():
        try:
            tables[name] = test()
        except NothingTestedError as error:
            logger.warning("The table of %s is omitted. %s", name, error)
    return tables
