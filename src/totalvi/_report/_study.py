"""The report sections on differences between conditions."""

import pandas as pd

from totalvi import pl
from totalvi._report._elements import Section, render_image

_MAX_ROWS = 200


def _format_effects(table: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
    return table[labels].assign(
        **{
            "log2 fold change": table["lfc"].round(2),
            "95% interval": [
                f"{low:.2f} to {high:.2f}"
                for low, high in table[["lfc_lower", "lfc_upper"]].to_numpy()
            ],
            "adjusted p": table["padj"].map("{:.2g}".format),
            "note": table["note"],
        }
    )


def build_abundance_section(table: pd.DataFrame) -> Section:
    """Report the groups whose abundance differs between conditions."""
    table = table.dropna(subset="pvalue")
    changes = [
        f"{row.group} ({'higher' if row.lfc > 0 else 'lower'}, {row.comparison})"
        for row in table[table["is_significant"]].itertuples()
    ]
    return Section(
        "Abundance between conditions",
        f"Abundance differs for {', '.join(changes)}."
        if changes
        else "No group's abundance differs significantly.",
        "Donors are the replicates. A change is relative to the groups that did not change, since "
        "fractions sum to one. With few donors, only large changes are detected.",
        [
            render_image(pl.differential_abundance(table, comparison=name), "Changes in abundance")
            for name in table["comparison"].unique()
        ],
        _format_effects(table, ["comparison", "group"]),
        warnings=[f"In the test of abundance: {note}." for note in table["note"].unique() if note],
    )


def build_conditions_section(table: pd.DataFrame) -> Section:
    """Report the genes and proteins that differ between conditions."""
    table = table.dropna(subset="pvalue")
    hits = table[table["is_de"]].sort_values("pvalue")
    counts = hits.groupby("modality")["feature"].nunique()
    finding = (
        f"{counts.get('protein', 0):,} proteins and {counts.get('rna', 0):,} genes differ in at "
        "least one group."
    )
    is_confounded = bool(table["note"].str.startswith("confounded with batch").any())
    warning = "The condition is confounded with the batch, so its changes may be batch effects."
    return Section(
        "Expression between conditions",
        finding,
        "Donors are the replicates, within each group. A dot marks a significant change, and gray "
        f"an untested feature. The table has up to {_MAX_ROWS} significant changes.",
        [
            render_image(pl.compare_conditions(table, comparison=name), "Changes in expression")
            for name in table["comparison"].unique()
        ],
        _format_effects(hits.head(_MAX_ROWS), ["comparison", "group", "modality", "feature"])
        if len(hits)
        else None,
        warnings=[warning] * is_confounded,
    )
