"""Gating of cells by protein thresholds, as in flow cytometry."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from totalvi._antibodies.protein_index import ProteinIndex
from totalvi.data import Container, keys
from totalvi.data.dataset import get_protein_layer, read_batches, read_groups, read_protein_layer
from totalvi.data.setup import find_sample_key, read_stored_setup
from totalvi.tl._common.gate_expression import (
    Expression,
    evaluate_expression,
    find_parent,
    iterate_conditions,
    parse_expression,
)
from totalvi.tl._common.thresholds import (
    ManualThresholds,
    estimate_thresholds,
    expand_to_cells,
    tabulate_manual_thresholds,
)
from totalvi.tl._common.writers import check_output_keys

type Parents = dict[str, str | None]


def _parse_gates(gates: Mapping[str, str], proteins: ProteinIndex) -> dict[str, Expression]:
    is_valid = isinstance(gates, Mapping) and all(
        isinstance(text, str) and text.strip() for pair in gates.items() for text in pair
    )
    if not (is_valid and gates):
        raise ValueError(
            f"`gates` must map names to expressions, as in {{'T': 'CD3+ CD19-'}}, got {gates!r}."
        )
    expressions: dict[str, Expression] = {}
    for name, text in gates.items():
        try:
            expressions[name] = parse_expression(text, proteins, expressions)
        except ValueError as error:
            raise ValueError(f"Invalid gate {name!r}: {error}") from None
    return expressions


def _assign_labels(membership: pd.DataFrame, parents: Parents) -> pd.Categorical:
    """Return each cell's innermost gate that is not in conflict with another of its gates."""
    masks = membership.fillna(False).astype(bool)
    # A gate whose cells are all in another is nested in it, also if it does not name that gate.
    overlap = masks.T.astype(np.float32) @ masks.astype(np.float32)
    is_nested = overlap.eq(masks.sum(), axis=0)
    codes = np.full(len(masks), -1)
    depths = is_nested.sum(axis=1).sort_values(kind="stable")
    for name in depths.index:
        is_unrelated = ~(is_nested.loc[name] | is_nested[name])
        is_selected = masks[name] & ~masks.loc[:, is_unrelated].any(axis=1)
        codes[is_selected.to_numpy()] = list(parents).index(name)
    return pd.Categorical.from_codes(codes, pd.Index(list(parents)))


def _count_cells(membership: pd.DataFrame, parents: Parents, samples: pd.Series) -> pd.DataFrame:
    tables = {}
    for name, parent in parents.items():
        is_in_parent = membership[parent].fillna(False) if parent else True
        is_counted = membership[name].notna() & is_in_parent
        columns = {"n_cells": membership[name].fillna(False), "n_parent": is_counted}
        table = pd.DataFrame(columns).astype(int).groupby(samples, observed=True).sum()
        table.insert(0, "parent", parent or "")
        tables[name] = table.assign(percent_of_parent=100 * table["n_cells"] / table["n_parent"])
    return pd.concat(tables, names=["gate", "sample"]).reset_index()


def gate(
    mdata: Container,
    gates: Mapping[str, str],
    *,
    key_added: str = keys.GATE,
    thresholds: ManualThresholds | None = None,
    layer: str = keys.DENOISED,
    sample_key: str | None = None,
) -> pd.DataFrame:
    """Select cells by expressions over their proteins, and count them in each sample.

    ``CD3+`` and ``CD3-`` compare a protein with its threshold in the cell's batch, and ``CD56>50``
    with a number. Terms are joined by a space or ``&``, by ``|``, and by parentheses; ``!`` negates
    one. An expression that includes the name of an earlier gate is nested in that gate.

    By default a threshold is the cut of `layer` that best reproduces the foreground calls of
    :func:`denoise` in a batch.

    Parameters
    ----------
    mdata
        The object that :func:`denoise` has written to.
    gates
        An expression for each name. A protein may be named by its antigen: ``CD8`` finds
        ``CD8a_TotalSeqB``.
    key_added
        The key of the results in `obs`, `obsm` and `uns`.
    thresholds
        Thresholds that replace the model's, in the units of `layer`: a number for each protein, or
        a number for each of some batches, as in ``{"CD3": 20, "CD4": {"batch1": 8}}``.
    layer
        The values to compare: ``"denoised"``, ``"standardized"``, ``"counts"`` or another layer.
    sample_key
        The column of `obs` to count by. By default the fit's `sample_key`, else ``"sample"``, else
        the batches.

    Returns
    -------
    A row for each ``gate`` and ``sample``, with ``parent``, ``n_cells``, ``n_parent`` and
    ``percent_of_parent``. A cell that lacks a deciding protein is not counted. These are written:

    ``obs[key_added]``
        Each cell's innermost gate, for use as `labels_key`. A cell in two gates that only overlap
        gets one that holds both, or else NaN.
    ``obsm[key_added]``
        Cells x gates: whether the cell is in the gate.
    ``uns[key_added]``
        The ``gates``, the ``layer`` and the ``thresholds``.

    Examples
    --------
    >>> tv.tl.denoise(model, mdata)
    >>> table = gate(mdata, {"A": "protein1+", "A and B": "A & protein2+"})
    >>> table["parent"].unique().tolist()
    ['', 'A']
    """
    setup = read_stored_setup(mdata)
    check_output_keys(setup, [key_added], in_obsm=True)
    if mdata.is_view:
        raise ValueError("`mdata` is a view, which cannot be modified. Pass a copy.")
    proteins = ProteinIndex(get_protein_layer(mdata, setup, layer).features)
    expressions, batches = _parse_gates(gates, proteins), read_batches(mdata, setup)
    conditions = [term for root in expressions.values() for term in iterate_conditions(root)]
    values = read_protein_layer(mdata, setup, layer, sorted({term.protein for term in conditions}))
    manual = tabulate_manual_thresholds(thresholds, proteins, batches)
    table = manual.reindex(columns=sorted({t.protein for t in conditions if t.number is None}))
    if len(incomplete := table.columns[table.isna().any()]):
        foreground = read_protein_layer(mdata, setup, keys.FOREGROUND, list(incomplete))
        table = table.fillna(estimate_thresholds(values, foreground, batches))
    membership, limits = pd.DataFrame(index=mdata.obs_names), expand_to_cells(table, batches)
    for name, expression in expressions.items():
        membership[name] = evaluate_expression(expression, values, limits, membership)

    parents = {name: find_parent(expression) for name, expression in expressions.items()}
    sample_key = sample_key or find_sample_key(mdata)
    samples = "all" if sample_key is None else read_groups(mdata, sample_key, mdata.obs_names)
    counts = _count_cells(membership, parents, pd.Series(samples, mdata.obs_names))
    records = table.rename_axis(index="batch", columns="protein").stack().to_frame("threshold")
    records["is_manual"] = manual.reindex_like(table).notna().stack()
    mdata.obs[key_added] = _assign_labels(membership, parents)
    mdata.obsm[key_added] = membership.fillna(False).to_numpy(bool)
    mdata.uns[key_added] = {
        "gates": pd.DataFrame({"name": list(gates), "expression": list(gates.values())}),
        "layer": layer,
        "thresholds": records.reset_index().astype({"batch": str, "protein": str}),
    }
    return counts
