"""The table of antigens, and the lookup of an antigen in an antibody's label."""

import re
from collections import Counter
from functools import cache
from importlib.resources import files

import pandas as pd

_GREEK = str.maketrans("αβγδεζκλ", "abgdezkl")
_GREEK_WORDS = re.compile("alpha|beta|gamma|delta|epsilon|ligand|receptor")
# A clone has a digit, unlike a synonym such as "Recombinant".
_CLONE = re.compile(r".*\d")
# After an antigen, these tokens name another molecule: a ligand, receptor, subunit or V segment.
_MODIFIER = re.compile(r"(?:[a-z]|r[abg]|v[abgdr]?\d+)$")
# These reagents contain an antigen's name but do not measure that antigen.
_OTHER_REAGENT = re.compile(r"(?:tetra|penta|dextra|multi)mer|phospho|(?<![a-z])car(?![a-z])", re.I)
_UNSEPARATED_AFFIX = re.compile(
    r"^(?:(?:anti|adt)?(?:human|mouse|hu|ms|[hma])?(?=cd\d)|x(?=\d))|(?:totalseq[a-d]?|adt|prot)$"
)
_CD_NUMBER = re.compile(r"cd\d")
_MAX_ALIAS_TOKENS = 8


def normalize_name(name: str) -> str:
    """Return a spelling without case or punctuation. CD3.1 remains distinct from CD31."""
    letters = _GREEK_WORDS.sub(lambda word: word[0][0], name.casefold().translate(_GREEK))
    return "".join(re.findall(r"[a-z0-9]|(?<=\d)\.(?=\d)", re.sub(r"[\W_]+", ".", letters)))


@cache
def load_antigens() -> pd.DataFrame:
    """Return the model-labeled table of targets, with their human and mouse genes.

    ``exact`` is false if the antigen is not simply the gene's product. ``isoform`` is true if it is
    one splice isoform or allele, and ``pan_leukocyte`` if essentially all leukocytes express it.
    """
    with files(__package__).joinpath("antigens.csv").open(encoding="utf-8") as table:
        return pd.read_csv(table, index_col="target", keep_default_na=False)


@cache
def _build_target_index() -> dict[str, str]:
    """Map normalized spellings to targets. Precedence: aliases, human symbols, mouse symbols."""
    table = load_antigens()
    index: dict[str, str] = {}
    for species in ("mouse", "human"):
        genes = table.loc[table["exact"] & (table[species] != ""), species].map(normalize_name)
        target_counts = Counter(genes)
        index |= {gene: target for target, gene in genes.items() if target_counts[gene] == 1}
    for target, aliases in table["aliases"].items():
        index |= dict.fromkeys(map(normalize_name, [target, *aliases.split()]), target)
    return index


def look_up_target(text: str) -> str | None:
    """Return the target that all of `text` names, as in ``hCD3`` or ``CD279PD1``."""
    index, key = _build_target_index(), normalize_name(text)
    if target := index.get(key) or index.get(_UNSEPARATED_AFFIX.sub("", key)):
        return target
    for split in range(3, 8) if _CD_NUMBER.match(key) else []:
        if (target := index.get(key[:split])) and index.get(key[split:]) == target:
            return target
    return None


def _match_prefix(tokens: list[str]) -> tuple[str | None, list[str]]:
    """Return the target that the longest prefix of `tokens` names, and the remaining tokens."""
    for stop in range(min(len(tokens), _MAX_ALIAS_TOKENS), 0, -1):
        if target := look_up_target(" ".join(tokens[:stop])):
            return target, tokens[stop:]
    return None, tokens


def _match_tokens(tokens: list[str]) -> tuple[str, str] | None:
    """Return the target and clone of a label that starts with a target."""
    target, remaining = _match_prefix(tokens)
    if target is None:
        return None
    if (
        remaining
        and _MODIFIER.match(normalize_name(remaining[0]))
        and not _match_prefix(remaining)[0]
    ):
        is_clone = len(remaining[0]) == 1 and _CLONE.match("".join(remaining[1:2]))  # "B-LY6"
        if not is_clone:
            return None
    clone_tokens = []
    while remaining:
        synonym, after_synonym = _match_prefix(remaining)
        if synonym is None:
            clone_tokens.append(remaining.pop(0))
        elif synonym != target and all(
            _CD_NUMBER.match(normalize_name(leading_token))
            for leading_token in (tokens[0], remaining[0])
        ):
            return None  # A complex of two antigens.
        else:
            remaining = after_synonym
    clone = "-".join(token for token in clone_tokens if token.casefold() != "clone")
    return target, clone if _CLONE.match(clone) else ""


def find_target(label: str) -> tuple[str, str] | None:
    """Return the table's name of the antigen in `label` and the clone, or `None` if it has none."""
    unparenthesized = re.sub(r"\s*\(.*\)", " ", label)
    for text in (label, unparenthesized):
        if target := look_up_target(text):
            return target, ""
    if _OTHER_REAGENT.search(label):
        return None
    tokens = re.findall(r"[^\W_]+", unparenthesized)
    if match := _match_tokens(tokens):
        return match
    for text in re.findall(r"\((.*?)\)", label):
        if target := look_up_target(text):
            return target, ""
    if _match_prefix(tokens)[0]:
        return None
    # After an unrecognized prefix, only a CD number is unambiguous.
    for start, token in enumerate(tokens):
        if _CD_NUMBER.match(_UNSEPARATED_AFFIX.sub("", normalize_name(token))):
            return _match_tokens(tokens[start:])
    return None
