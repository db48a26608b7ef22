"""Parsing of antibody names into a target, a role, and the tags that identify the reagent."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from totalvi._antibodies.antigens import find_target, normalize_name
from totalvi._antibodies.roles import find_isotype, is_hashtag

_SEPARATOR = r"[\s_.:-]"
_VENDOR = re.compile(
    rf"(?:^|{_SEPARATOR}+)(?:total{_SEPARATOR}?seq(?:{_SEPARATOR}?[a-d](?![a-z]))?|(?:ts|total)[a-d]"
    rf"|adt|(?<!tcr.)(?<!^i.)ab|abseq|prot|protein|cite|citeseq|antibody|pabo)(?=$|{_SEPARATOR})",
    re.IGNORECASE,
)
_SPECIES = r"hu(?:man)?|hs|m(?:ou)?se?|r(?:a)?t"
_REACTIVITY = re.compile(
    rf"^(?:(?:[a-z]+{_SEPARATOR})?anti(?:{_SEPARATOR}+|(?={_SPECIES})))?"
    rf"((?:(?:{_SPECIES})(?:{_SEPARATOR}|/)*)+(?<![a-z]))?",
    re.IGNORECASE,
)
_BARCODE = re.compile(rf"{_SEPARATOR}+([ACGT]{{8,}})$")
_CATALOGUE = re.compile(
    rf"(?:^|{_SEPARATOR}+)(?:[A-D](\d{{4}})|(?i:total.?seq.?|ts)[A-D].?(\d{{3,4}})"
    rf"|(A[HM][SM]\d{{4}}))(?=$|{_SEPARATOR})"
)
_SUBCLASS = re.compile(r"igg(?:[134]|2[abc]?)")
# No isotype control has these names, so a panel with one of them stains IgG subclasses.
_STAINED_SUBCLASSES = {"IgG2", "IgG3", "IgG4"}


class Antibody(NamedTuple):
    """The fields of an antibody's name. A field that the name lacks is empty."""

    target: str
    clone: str = ""
    catalogue_number: str = ""
    barcode: str = ""
    gene: str = ""
    isotype_control: bool = False
    hashtag: bool = False
    species: str = ""
    """``"human"`` or ``"mouse"``, if the name states reactivity with only one of them."""


def _strip_vendor_affixes(label: str) -> str:
    return _VENDOR.sub("", _CATALOGUE.sub("", _BARCODE.sub("", label))).strip(" _.:-")


def _split_reactivity(label: str) -> tuple[str, str]:
    """Return the species in a prefix such as ``anti-mouse`` or ``Hu.``, and the remaining label."""
    match = _REACTIVITY.match(label)
    assert match is not None
    prefix = (match[1] or "").casefold()
    species = [name for name in ("human", "mouse") if name[0] in prefix.replace("human", "h")]
    return species[0] if len(species) == 1 else "", label[match.end() :] or label


def parse_antibody(name: str) -> Antibody:
    """Parse a name or feature ID as BioLegend, 10x Genomics, BD, CITE-seq-Count or R spell it."""
    label, *fields = name.replace("™", "").split("|")
    gene = fields[0].strip() if len(fields) > 2 else ""
    catalogue = _CATALOGUE.search("_".join([label, *fields]))
    barcode = _BARCODE.search(label)
    label = _strip_vendor_affixes(label) or name
    antibody = Antibody(
        label,
        catalogue_number="".join(catalogue.groups("")).zfill(4) if catalogue else "",
        barcode=barcode[1] if barcode else "",
    )
    if is_hashtag(name, label, antibody.catalogue_number, antibody.barcode):
        return antibody._replace(hashtag=True)
    label, _, clone = label.partition(":")
    if control := find_isotype(label, antibody.catalogue_number) or find_isotype(clone, ""):
        return antibody._replace(target=control, clone=clone, isotype_control=True)
    species, label = _split_reactivity(label)
    target, suffix = find_target(label) or (re.sub(r"\s*\(.*\)", "", label) or label, "")
    antibody = antibody._replace(target=target, gene=gene, species=species)
    if suffix.isdigit() and len(suffix) == 1:  # Appended to make the name unique.
        return antibody._replace(barcode=antibody.barcode or suffix)
    return antibody._replace(clone=re.sub(r"[\W_]+", "-", (clone or suffix).upper()))


def _find_bare_subclass(name: str) -> str | None:
    """Return the IgG subclass if `name` states nothing else, such as a host or "control"."""
    label = _strip_vendor_affixes(re.split("[|:]", name)[0])
    return f"IgG{normalize_name(label)[3:]}" if _SUBCLASS.fullmatch(normalize_name(label)) else None


def parse_panel(
    names: Iterable[str], feature_ids: Iterable[object] | None = None
) -> list[Antibody]:
    """Parse the antibodies of one panel, with the evidence of feature IDs and of the other names.

    A bare subclass such as ``IgG1`` is a control, unless the panel stains other subclasses or has
    an explicit control of that subclass.
    """
    names = list(names)
    antibodies = list(map(parse_antibody, names))
    subclasses = list(map(_find_bare_subclass, names))
    stains_subclasses = any(antibody.target in _STAINED_SUBCLASSES for antibody in antibodies)
    explicit_controls = {
        antibody.target.removeprefix("Mouse_")
        for antibody, subclass in zip(antibodies, subclasses, strict=True)
        if antibody.isotype_control and subclass is None
    }
    for index, subclass in enumerate(subclasses):
        if subclass and (stains_subclasses or f"{subclass}_isotype" in explicit_controls):
            antibodies[index] = antibodies[index]._replace(target=subclass, isotype_control=False)
    for index, feature_id in enumerate([] if feature_ids is None else feature_ids):
        if not isinstance(feature_id, str) or antibodies[index].hashtag:
            continue
        from_id = parse_antibody(feature_id)
        if from_id.hashtag:
            antibodies[index] = Antibody(names[index], hashtag=True)
        elif (
            from_id.isotype_control
            and not antibodies[index].isotype_control
            and _find_bare_subclass(feature_id) is None
        ):
            antibodies[index] = from_id
    return antibodies
