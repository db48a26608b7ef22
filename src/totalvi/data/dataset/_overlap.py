"""Validation of the overlap between two lists of features."""

import pandas as pd

from totalvi._utils.names import format_names

_ENSEMBL_ID_PATTERN = r"ENS[A-Z]*G\d{6,}"
_MIN_SHARED_GENES, _MIN_SHARED_FRACTION = 100, 0.05


def has_enough_genes(n_shared: int, n_expected: int) -> bool:
    """Return whether `n_shared` is at least a third of `n_expected`, or at least 100 and 5%."""
    return n_shared >= min(
        n_expected / 3, max(_MIN_SHARED_GENES, _MIN_SHARED_FRACTION * n_expected)
    )


def check_shared_genes(
    expected_genes: pd.Index, actual_genes: pd.Index, *, owner: str, other: str
) -> None:
    """Raise if `actual_genes` has too few of `expected_genes`, and name the likely cause."""
    n_shared = int(expected_genes.isin(actual_genes).sum())
    n_shared_ignoring_case = int(
        expected_genes.str.casefold().isin(actual_genes.str.casefold()).sum()
    )
    case_differs = n_shared_ignoring_case > 2 * n_shared
    if has_enough_genes(n_shared, len(expected_genes)) and not case_differs:
        return
    has_ids = [
        names.str.match(_ENSEMBL_ID_PATTERN).mean() > 0.5
        for names in (expected_genes, actual_genes)
    ]
    if case_differs:
        hint = (
            f"{n_shared_ignoring_case:,} would match but for letter case. If the species is the "
            "same, use the same case in both; if not, map the genes to their orthologs."
        )
    elif has_ids[0] != has_ids[1]:
        id_source, symbol_source = (owner, other) if has_ids[0] else (other, owner)
        hint = (
            f"The names are Ensembl IDs in {id_source} and symbols in {symbol_source}. Set "
            "`var_names` to the same identifier type in both."
        )
    else:
        hint = "Check the species and the naming, and use the counts from before gene selection."
    raise ValueError(
        f"Only {n_shared:,} of the {len(expected_genes):,} genes of {owner} "
        f"({format_names(expected_genes, 2)}) are in {other} ({format_names(actual_genes, 2)}), "
        f"which is too few. {hint}"
    )


def check_case_variants(first_names: pd.Index, second_names: pd.Index) -> None:
    """Raise if a protein name differs only in case between `first_names` and `second_names`."""
    unmatched = {name.casefold(): name for name in first_names.difference(second_names)}
    for name in second_names.difference(first_names):
        if name.casefold() in unmatched:
            raise ValueError(
                f"The proteins {unmatched[name.casefold()]!r} and {name!r} differ only in letter "
                "case. Use one spelling if they are the same protein; otherwise rename one."
            )
