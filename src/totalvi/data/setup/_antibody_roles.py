"""Identification of hashtags and isotype controls among the antibodies."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from totalvi._antibodies.names import parse_antibody
from totalvi._antibodies.roles import parse_flags, try_parse_flags
from totalvi._utils.names import format_label, format_names, get_indices, to_name_list
from totalvi.data import keys
from totalvi.data.matrix import load_table
from totalvi.data.setup._accessors import get_protein_matrix
from totalvi.data.setup._config import Container, SetupConfig

logger = logging.getLogger(__name__)


def get_protein_var(container: Container, setup: SetupConfig) -> pd.DataFrame:
    """Return the protein modality's `var`, or its equivalent in an AnnData's `uns`."""
    if setup.rna_modality is None:
        return load_table(container.uns.get(keys.ANTIBODIES, pd.DataFrame()))
    protein = container.mod.get(setup.protein_key)
    return pd.DataFrame() if protein is None else load_table(protein.var)


def _drop_empty_values(column: pd.Series) -> pd.Series:
    """Return the values and index of `column` as text, without NaN and empty strings."""
    text = column.astype(object).dropna().map(format_label).astype(str).rename(index=format_label)
    return text[text != ""]


def find_hashtags(container: Container, setup: SetupConfig, antibodies: pd.Index) -> pd.Index:
    """Return the hashtags among `antibodies`: by ``var["hashtag"]`` where set, else by name."""
    column = get_protein_var(container, setup).get(keys.HASHTAG, pd.Series())
    declared = parse_flags(column).dropna().rename(index=format_label).to_dict()
    is_hashtag = [
        declared[name] if name in declared else parse_antibody(name).hashtag for name in antibodies
    ]
    return antibodies[np.array(is_hashtag, bool)]


def select_modeled_proteins(
    container: Container, setup: SetupConfig, antibodies: pd.Index
) -> list[str]:
    """Return `antibodies` without the hashtags, whose counts identify samples, not cell states."""
    hashtags = find_hashtags(container, setup, antibodies)
    hint = f"To model one as a protein, set its var[{keys.HASHTAG!r}] to False."
    if len(hashtags) == len(antibodies):
        raise ValueError(f"Every antibody is a hashtag: {format_names(hashtags)}. {hint}")
    if len(hashtags):
        logger.info("Excluded the hashtags %s from the model. %s", format_names(hashtags), hint)
    return antibodies.drop(hashtags).tolist()


def _convert_to_series(argument: Any, antibodies: pd.Index) -> pd.Series:
    """Return `isotype_controls` as a Series. A mask is indexed by `antibodies`."""
    if isinstance(argument, Mapping):
        return pd.Series(dict(argument), dtype=object)
    if isinstance(argument, pd.Series) and not pd.api.types.is_integer_dtype(argument.index):
        return argument
    is_sequence = isinstance(argument, Iterable) and not isinstance(argument, str)
    values = pd.Series(list(argument) if is_sequence else [argument], dtype=object)
    if pd.api.types.infer_dtype(values) != "boolean":
        return values
    if len(values) != len(antibodies):
        raise ValueError(
            f"`isotype_controls` is a mask of {len(values)} values for {len(antibodies)} "
            "antibodies. Pass one value for each antibody, or the names of the controls."
        )
    return values.set_axis(antibodies)


def find_isotype_controls(
    container: Container, setup: SetupConfig, proteins: list[str], argument: Any
) -> list[str]:
    """Return the controls among `proteins`, from `argument` or ``var["isotype_control"]``.

    Both may hold booleans by antibody, or the name of each antibody's control. `argument` may
    also be a list of names or a mask.
    """
    antibodies = get_protein_matrix(container, setup).features
    if argument is None:
        column = get_protein_var(container, setup).get(keys.ISOTYPE_CONTROL, pd.Series())
        text = _drop_empty_values(column)
        text = text[text.index.isin(proteins)]
    else:
        text = _drop_empty_values(_convert_to_series(argument, antibodies))
    booleans = try_parse_flags(text)
    if booleans is not None and (argument is None or text.index.isin(antibodies).any()):
        names = text.index[booleans.to_numpy(bool, na_value=False)]
    elif argument is None and not text.isin(proteins).all():
        raise ValueError(
            f"var[{keys.ISOTYPE_CONTROL!r}] must be True for controls and False for other "
            f"antibodies, but has {format_names(text.unique())}. Or pass `isotype_controls`."
        )
    else:
        names = text.unique()
        for antibody, control in text.items():
            if (
                parse_antibody(antibody).isotype_control
                and not parse_antibody(control).isotype_control
            ):
                raise ValueError(
                    f"`isotype_controls` maps the control {antibody!r} to {control!r}. Pass "
                    "{antibody: its isotype control}, or a list of the controls."
                )
    indices = get_indices(
        to_name_list(names), proteins, error_prefix="Unknown names in `isotype_controls`"
    )
    if len(set(indices)) == len(proteins):
        raise ValueError(
            f"Every antibody is declared an isotype control: {format_names(proteins)}. List only "
            f"the controls in `isotype_controls` or var[{keys.ISOTYPE_CONTROL!r}]."
        )
    return [proteins[index] for index in np.unique(indices)]
