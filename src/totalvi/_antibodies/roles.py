"""Recognition of hashtags and isotype controls, from names and from a `var` column of flags."""

import re

import pandas as pd

from totalvi._antibodies.antigens import find_target, normalize_name
from totalvi._utils.names import format_label, format_names

_HASHTAG_WORD = re.compile(
    r"(?i:hash|sample.?tag|multi.?seq|cell.?plex|stabo|lnh.?94.*2m2|m1.?42.*30.?f11"
    r"|(?<![a-z])(?:[hm]|human|mouse)?(?:htos?|cmo)(?![a-z]))|(?<![A-Z])HTO"
)
_NUMBERED_SAMPLE = re.compile(r"(?:tag|ht|smk|multi|bar|sample|donor|patient)0?(?:1?\d|2[0-4])")
# BioLegend's TotalSeq numbers of the human, mouse and nuclear hashtags.
_HASHTAG_NUMBERS = {f"0{start + offset}" for start in (251, 301, 451) for offset in range(15)}
_HASHTAG_BARCODES = {
    *("GTCAACTCTTTAGCG", "TGATGGCCTATTGGG", "TTCCGCCTCTCTTTG", "AGTAAGTTCAGCGTA"),
    *("AAGTATCGTTTCGCA", "GGTTGCCAGATGTCA", "TGTCTTTCCTGCCAG", "CTCCTCTGCAATTAC"),
    *("CAGTAGTCACGGTCA", "ATTGACCCGCGTTAG", "TAACGACCAGCCATA", "AAATCTCTCAGGCTC"),
    *("CTGTATGTCCGATTG", "TAAGATTCAGAGCGA", "ACCCACCAGTAAGAC", "GGTCGAGAGCATTCA"),
    *("CTTGCCGCATGTCAT", "AAAGCATTCTTCACG", "CTTTGTCTTTGTGAG", "TATGCTGCCACGGTA"),
    *("GAGTCTGCCAGTATC", "TATAGAACGCCAGGC", "TGCCTATGAAACAAG", "CCGATTGTAACAGAC"),
    *("GCTTACCGAATTAAC", "CTGCAAATATAACGG", "CTACATTGCGATTTG", "CTTTCGCCAACTCTG"),
}
_BARCODE_LENGTH = 15

# The clone, TotalSeq number and isotype of BioLegend's controls.
_CONTROL_PRODUCTS = [
    ("mopc21", "0090", "Mouse_IgG1"),
    ("mopc173", "0091", "Mouse_IgG2a"),
    ("mpc11", "0092", "Mouse_IgG2b"),
    ("rtk4530", "0095", "Rat_IgG2b"),
    ("rtk2071", "0236", "Rat_IgG1"),
    ("g0114f7", "0237", "Rat_IgG1"),
    ("rtk2758", "0238", "Rat_IgG2a"),
    ("rtk4174", "0240", "Rat_IgG2c"),
    ("htk888", "0241", "Hamster_IgG"),
]
_HOST_PATTERNS = {
    "Hamster": r"ham|^ah(?=ig)",
    "Mouse": r"mouse|murine|^m(?:s|o|u)?(?=ig)|(?<=[\dabck])ms",
    "Rabbit": r"rabbit|^rb(?=ig)",
    "Rat": r"rat|^r(?:t|ag)?(?=ig)",  # Hao et al. 2021 has "Rag-IgG2c".
    "Goat": r"goat",
}
_IMMUNOGLOBULIN = re.compile(r"ig(g(?:2[abc]|[1-4])?|m)")
_CONTROL_WORD = re.compile(r"control|cn?tr?l|iso|blank")
# Words that may accompany an immunoglobulin or a control word in a control's name.
_CONTROL_VOCABULARY = re.compile(
    r"(?:isotype|iso|control|cn?tr?l|blank|negative|neg|ig(?:g(?:2[abc])?|m)|kappa|lambda|armenian"
    r"|arm|syrian|hamster|ham|mouse|murine|rabbit|goat|rat|rag|ms|mo|mu|rt|rb|ah|[mrkl\d.])++"
)
_FLAG_VALUES = (
    dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True)
    | dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], False)
    | dict.fromkeys(["", "nan", "na"], None)
)


def is_hashtag(name: str, label: str, catalogue_number: str, barcode: str) -> bool:
    """Return whether a feature is a hashtag. `label` is `name` without the vendor's affixes."""
    if _HASHTAG_WORD.search(name) or _NUMBERED_SAMPLE.fullmatch(normalize_name(label)):
        return True
    is_product = (
        catalogue_number in _HASHTAG_NUMBERS
        or (barcode or label)[:_BARCODE_LENGTH] in _HASHTAG_BARCODES
    )
    # Custom conjugates can reuse a barcode.
    return is_product and find_target(label) is None


def find_isotype(label: str, catalogue_number: str) -> str | None:
    """Return a control's standard name, or `None` if `label` does not name a control."""
    key = normalize_name(label)
    for clone, number, isotype in _CONTROL_PRODUCTS:
        if clone in key or (number == catalogue_number and find_target(label) is None):
            return f"{isotype}_isotype"
    immunoglobulin = _IMMUNOGLOBULIN.search(key)
    has_control_word = _CONTROL_WORD.search(key)
    has_only_control_vocabulary = _CONTROL_VOCABULARY.fullmatch(key)
    if immunoglobulin is None:
        is_control = "isotype" in key or (has_control_word and has_only_control_vocabulary)
        return label if is_control else None
    subclass = immunoglobulin[1].capitalize()
    host = next((host for host, regex in _HOST_PATTERNS.items() if re.search(regex, key)), "")
    if not has_control_word:
        # "anti-mouse IgG1", "Hu.IgG" and BioLegend's "Ms.IgG1" bind that immunoglobulin.
        if not has_only_control_vocabulary or label.casefold().startswith("ms."):
            return None
        has_light_chain = re.match("[kl]", key[immunoglobulin.end() :])
        if subclass == "M" and not (host and has_light_chain):
            return None
        if subclass in ("G", "G2", "G3", "G4") and not host:
            return None
    return "_".join(filter(None, [host, f"Ig{subclass}", "isotype"]))


def try_parse_flags(column: pd.Series) -> pd.Series | None:
    """Convert values such as Cell Ranger's "TRUE", "FALSE" and "" to nullable booleans.

    Returns `None` if any value is not a flag.
    """
    text = (
        column.astype(object)
        .where(column.notna(), "")
        .map(lambda value: format_label(value).strip().lower())
    )
    return text.map(_FLAG_VALUES).astype("boolean") if text.isin(_FLAG_VALUES).all() else None


def parse_flags(column: pd.Series) -> pd.Series:
    """Convert a `var` column to nullable booleans, or raise if it has other values."""
    if (flags := try_parse_flags(column)) is None:
        raise ValueError(
            f"var[{column.name!r}] must be True, False or empty for each antibody, got "
            f"{format_names(column.unique())}. Correct or rename the column."
        )
    return flags
