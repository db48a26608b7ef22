"""Classification of features as genes, antibodies or hashtags."""

import logging
import re

import numpy as np
import pandas as pd
from anndata import AnnData

from totalvi._antibodies.antigens import load_antigens
from totalvi._antibodies.names import parse_antibody, parse_panel
from totalvi._antibodies.roles import try_parse_flags
from totalvi._utils.names import format_names
from totalvi._utils.warning_filters import suppress_warnings
from totalvi.data import keys
from totalvi.data.setup import DEFAULT_MODALITY_NAMES

logger = logging.getLogger(__name__)

DUPLICATE_NAMES_PATTERN = "(Variable|Observation) names are not unique"
_MODALITY_BY_TYPE = (
    dict.fromkeys(DEFAULT_MODALITY_NAMES["RNA"] | {"mrna"}, keys.RNA)
    | dict.fromkeys(DEFAULT_MODALITY_NAMES["protein"], keys.PROTEIN)
    | dict.fromkeys(["multiplexing capture", "hto"], keys.HASHTAGS)
)
_ANTIBODY_NAME_PATTERN = r"\|pAbO$|total.?seq|^ADT[_.-]|[_.-](?:ADT|PROT)$"
_HASHTAG_NAME_PATTERN = r"^(?:hashtag|hto|sample.?tag)[\W_]*[A-Z]?\d"
_READ_COUNTER_NAMES = {"unmapped", "no_match", "total_reads", "bad_struct", "ambiguous"}
_MAX_PANEL_SIZE = 1_000
_MONTH = "(?:feb|mar|apr|sept?|oct|nov|dec)"
_DATE = (
    rf"X?\d\d?[-. ]+{_MONTH}(?:[-. ]\d+)?|{_MONTH}-\d\d"
    r"|\d{4}-\d\d-\d\d(?: [\d:]+)?|\d\d?[/.]\d\d?[/.]\d{2,4}"
)


def has_antibody_names(names: pd.Index) -> bool:
    """Return whether most `names` are antibodies. Gene symbols count only if also CD names."""
    if len(names) > _MAX_PANEL_SIZE:
        return False
    table = load_antigens()
    symbols = {*table["human"], *table["mouse"]} - set(table.index)

    def is_antibody(name: str) -> bool:
        antibody = parse_antibody(name)
        is_known_target = antibody.target in table.index and name not in symbols
        return (
            is_known_target
            or antibody.isotype_control
            or antibody.hashtag
            or bool(re.search("[ACGT]{8}", name))
        )

    return 2 * sum(map(is_antibody, names)) > len(names)


def _map_types(types: pd.Series) -> pd.Series:
    return types.str.strip().str.casefold().map(_MODALITY_BY_TYPE)


def find_feature_types(var: pd.DataFrame) -> pd.Series | None:
    """Return the feature types in `var`, or `None` if it has only biotypes or placeholders."""
    for key in var.columns.intersection(["feature_types", "feature_type", "Type"]):
        types = pd.Series(var[key].to_numpy(object)).map(str)
        if key == "feature_types":  # CellBender writes "NA" if its input had no types.
            is_valid = ~types.str.casefold().isin(["", "na", "<na>", "nan", "none", "unknown"])
        elif key == "feature_type":  # cellxgene writes biotypes.
            is_valid = _map_types(types).notna()
        else:  # DropletUtils copies Cell Ranger's types; others write biotypes such as "mRNA".
            is_valid = types.isin(["Gene Expression", "Antibody Capture"])
        if is_valid.any():
            return types
    return None


def _infer_modalities(adata: AnnData, as_protein: bool) -> pd.Series:
    """Return each feature's modality, or its feature type if that maps to no modality."""
    names = pd.Series(adata.var_names)
    if (types := find_feature_types(adata.var)) is not None:
        return _map_types(types).fillna(types)
    if as_protein and len(names) <= _MAX_PANEL_SIZE:
        return pd.Series(keys.PROTEIN, names.index)
    has_antibody_affix = names.str.contains(_ANTIBODY_NAME_PATTERN, case=False)
    if has_antibody_names(pd.Index(names)) and not names.str.endswith("|pAbO").any():
        return pd.Series(keys.PROTEIN, names.index)
    modality = pd.Series(
        np.where(has_antibody_affix | names.isin(_READ_COUNTER_NAMES), keys.PROTEIN, keys.RNA)
    )
    return modality.mask(names.str.contains(_HASHTAG_NAME_PATTERN, case=False), keys.HASHTAGS)


def _select_features(adata: AnnData, mask: np.ndarray) -> AnnData:
    with suppress_warnings(DUPLICATE_NAMES_PATTERN):
        subset = adata if mask.all() else adata[:, mask].copy()
    if not subset.var_names.is_unique:
        duplicates = subset.var_names[subset.var_names.duplicated()].unique()
        logger.warning(
            "Added suffixes such as '-1' to duplicate names: %s.", format_names(duplicates, 3)
        )
        with suppress_warnings("Suffix used"):
            subset.var_names_make_unique()
    return subset


def _convert_tag(var: pd.DataFrame, key: str) -> pd.Series:
    """Return `var[key]` as nullable booleans. A column of other values is copied to a new key."""
    if key in var and (flags := try_parse_flags(var[key])) is not None:
        return flags
    if key in var:
        logger.warning(
            "var[%r] has values other than true and false: %s. It is renamed %r.",
            *(key, format_names(var[key].unique(), 3), f"{key}_label"),
        )
        var[f"{key}_label"] = var[key]
    return pd.Series(pd.NA, var.index, dtype="boolean")


def split_antibodies(adata: AnnData) -> dict[str, AnnData]:
    """Split the hashtags from the proteins, and mark the isotype controls.

    A feature's tag in `var` takes precedence. If it is unset, the name and feature ID are parsed.
    """
    var = adata.var
    antibodies = parse_panel(var.index, var.get("gene_ids"))
    is_named_hashtag = var.index.str.contains(_HASHTAG_NAME_PATTERN, case=False)
    defaults = {
        keys.HASHTAG: is_named_hashtag | [antibody.hashtag for antibody in antibodies],
        keys.ISOTYPE_CONTROL: [antibody.isotype_control for antibody in antibodies],
        keys.NORMALIZED: [False] * len(var),
    }
    flags = {}
    for key, default in defaults.items():
        tag = _convert_tag(var, key)
        flags[key] = np.where(tag.isna(), default, tag.to_numpy(bool, na_value=False))
    is_hashtag = flags[keys.HASHTAG]
    if (types := find_feature_types(var)) is not None:
        is_hashtag = is_hashtag | (_map_types(types) == keys.HASHTAGS).to_numpy()
    for key, values in (flags | {keys.HASHTAG: is_hashtag}).items():
        if key in var or key == keys.ISOTYPE_CONTROL:
            adata.var[key] = values
    is_protein = ~is_hashtag & ~adata.var_names.str.casefold().isin(_READ_COUNTER_NAMES)
    masks = {keys.PROTEIN: is_protein, keys.HASHTAGS: is_hashtag}
    return {name: _select_features(adata, mask) for name, mask in masks.items() if mask.any()}


def _select_genes(adata: AnnData, is_gene: np.ndarray) -> AnnData:
    names = adata.var_names[is_gene]
    if len(dates := names[names.str.fullmatch(_DATE, case=False)]):
        logger.warning(
            "A spreadsheet converted genes such as MARCH1 or SEPT2 to dates: %s. Restore their "
            "names to match them with other samples.",
            format_names(dates),
        )
    rna = _select_features(adata, is_gene)
    for key in (keys.ISOTYPE_CONTROL, keys.HASHTAG, keys.NORMALIZED):
        if key in rna.var:
            rna.var[key] = _convert_tag(rna.var, key).to_numpy(bool, na_value=False)
    return rna


def split_features(adata: AnnData, *, as_protein: bool = False) -> dict[str, AnnData]:
    """Return the modalities in one matrix. Names are made unique only within each."""
    if {"ID", "Type"} <= set(adata.var) and "gene_ids" not in adata.var:  # From DropletUtils.
        adata.var["gene_ids"] = adata.var["ID"]
    feature_modalities = _infer_modalities(adata, as_protein)
    is_supported = feature_modalities.isin([keys.RNA, keys.PROTEIN, keys.HASHTAGS])
    for feature_type, n_features in feature_modalities[~is_supported].value_counts().items():
        logger.info("Dropped %d features of type %r.", n_features, feature_type)
    modalities = {}
    if (is_gene := (feature_modalities == keys.RNA).to_numpy()).any():
        modalities[keys.RNA] = _select_genes(adata, is_gene)
    if (is_antibody := (is_supported & ~is_gene).to_numpy()).any():
        modalities |= split_antibodies(_select_features(adata, is_antibody))
    return modalities
