"""Matching of gene symbols to the RNA's feature names, to which pipelines add affixes."""

import re
from functools import lru_cache

import pandas as pd

from totalvi._antibodies.antigens import normalize_name

_SYMBOL_COLUMNS = ["gene_symbols", "gene_symbol", "gene_name", "feature_name", "Symbol", "symbol"]
# BD Rhapsody's "CD4|NM_000616.4|Reference_end", also with R's separators, and Ensembl IDs.
_ACCESSION = re.compile(
    r"\|.*|[\W_]+(?:[NX][MR][\W_]\d|ENS[A-Z]*[GT]\d).*|^ENS[A-Z]*G\d+(?:\.\d+)?[\W_]+"
)
# Cell Ranger joins a genome's name with underscores, which Seurat converts to hyphens.
_GENOME_PREFIX = re.compile(r"^(?:.*_|(?i:(?:hg|mm|grc[hm])\d+|human|mouse|rna)[.:-]+)")
_PREVIOUS_SYMBOLS = {
    "ACKR1": "DARC",
    "ADGRE2": "EMR2",
    "ADGRE5": "CD97",
    "ADGRG1": "GPR56",
    "JAML": "AMICA1",
    "NECTIN1": "PVRL1",
    "NECTIN2": "PVRL2",
    "NECTIN3": "PVRL3",
    "VSIR": "C10orf54",
    "Adgre1": "Emr1",
    "Cd244a": "Cd244",
    "Lilrb4a": "Lilrb4",
    "Trgv1": "Tcrg-V1",
    "Trgv4": "Tcrg-V4",
    "Trgv5": "Tcrg-V5",
}


@lru_cache(maxsize=1)  # Several steps of one analysis index the same genes.
def _index_spellings(
    names: tuple[str, ...], *columns: tuple[object, ...]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the name of each symbol, and of each symbol without case and punctuation."""
    without_accession = [_ACCESSION.sub("", name) for name in names]
    without_genome = [_GENOME_PREFIX.sub("", name) for name in without_accession]
    names_by_symbol: dict[str, str] = {}
    for symbols in (names, *columns, without_accession, without_genome):
        for symbol, name in zip(symbols, names, strict=True):
            if isinstance(symbol, str):
                names_by_symbol.setdefault(symbol, name)
    pairs = reversed(names_by_symbol.items())
    return names_by_symbol, {normalize_name(symbol): name for symbol, name in pairs}


class GeneIndex:
    """A lookup from a gene symbol to its name in the RNA, built from the RNA's `var`."""

    names_by_symbol: dict[str, str]
    """Case-sensitive, which distinguishes human from mouse symbols."""

    def __init__(self, var: pd.DataFrame) -> None:
        columns = [var.index.astype(str), *(var[name] for name in _SYMBOL_COLUMNS if name in var)]
        self.names_by_symbol, self._names_by_key = _index_spellings(
            *(tuple(column.tolist()) for column in columns)
        )

    def find_name(self, symbol: str) -> str:
        """Return the RNA's name of `symbol`, or ``""`` if the RNA lacks that gene."""
        for candidate in (symbol, _PREVIOUS_SYMBOLS.get(symbol, "")):
            name = self.names_by_symbol.get(candidate) or self._names_by_key.get(
                normalize_name(candidate)
            )
            if name and normalize_name(candidate):
                return name
        return ""
