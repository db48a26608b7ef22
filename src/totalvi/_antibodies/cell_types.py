"""The hierarchical table of cell types and their markers."""

import re
from importlib.resources import files

import pandas as pd

from totalvi._utils.names import check_choice, format_names

_COLUMNS = ["cell_type", "parent", "lineage", "species", "proteins", "genes"]
SPECIES = ["human", "mouse"]


def load_marker_table() -> pd.DataFrame:
    """Return a new copy of the packaged table."""
    with files(__package__).joinpath("cell_types.csv").open(encoding="utf-8") as table:
        return pd.read_csv(table, keep_default_na=False)


def _check_hierarchy(table: pd.DataFrame) -> pd.Series:
    """Return the parent of each type. Raise unless the types form a tree."""
    named = table[table["parent"] != ""].drop_duplicates(["cell_type", "parent"])
    if len(duplicates := named["cell_type"][named["cell_type"].duplicated()]):
        raise ValueError(f"In `markers`, {format_names(duplicates)} must have only one parent.")
    parents = named.set_index("cell_type")["parent"]
    parents = parents.reindex(table["cell_type"].unique(), fill_value="")
    for name in parents.index:
        ancestors = [name]
        while parent := parents[ancestors[-1]]:
            check_choice(parent, parents.index, description="parent in `markers`")
            if parent in ancestors:
                raise ValueError(f"In `markers`, {parent!r} is its own ancestor.")
            ancestors.append(parent)
    return parents


def parse_marker_table(table: pd.DataFrame, species: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the types' ``parent`` and ``lineage``, and a row for each marker of `species`."""
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"`markers` must be a DataFrame, got {type(table).__name__}.")
    for column in table.columns:
        check_choice(column, _COLUMNS, description="column of `markers`")
    table = table.reindex(columns=_COLUMNS).astype(object).fillna("").map(lambda v: str(v).strip())
    if table.empty or (table["cell_type"] == "").any():
        raise ValueError("`markers` must have at least one row, each with a `cell_type`.")
    for name in table["species"].unique():
        check_choice(name or species, SPECIES, description="species in `markers`")
    types = _check_hierarchy(table).to_frame()
    lineages = table[table["lineage"] != ""].groupby("cell_type")["lineage"].first()
    types["lineage"] = [lineages.get(name, name) for name in types.index]
    rows = []
    for entry in table[table["species"].isin(["", species])].itertuples():
        for modality, text in (("protein", entry.proteins), ("rna", entry.genes)):
            for term in re.findall(r"[^\s,;]+", text):
                is_signed = term[-1] in "+-"
                marker = term[:-1] if is_signed else term
                rows.append((entry.cell_type, modality, marker, term[-1] != "-"))
    markers = pd.DataFrame(rows, columns=["cell_type", "modality", "marker", "is_positive"])
    return types, markers.drop_duplicates(["cell_type", "modality", "marker"], keep="last")
