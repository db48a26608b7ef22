"""Annotation of antibodies with targets, genes, roles and names that match across samples."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import pandas as pd
from anndata import AnnData
from mudata import MuData

from totalvi._antibodies.antigens import normalize_name
from totalvi._utils.limits import check_size
from totalvi._utils.names import check_choice, format_names
from totalvi._utils.warning_filters import MUDATA_WARNING_PATTERN, suppress_warnings
from totalvi.data import Container, SetupConfig, keys
from totalvi.data.setup import (
    describe_antibodies,
    discover_setup,
    get_protein_matrix,
    get_protein_var,
    get_rna_var,
)

logger = logging.getLogger(__name__)


class _Panel(NamedTuple):
    """The antibodies of one sample, and their location in it."""

    protein_var: pd.DataFrame
    """The existing annotations, indexed by antibody name."""
    rna_var: pd.DataFrame
    sample: Container | None = None
    protein_key: str | None = None
    """`None` if the sample is an AnnData of only proteins."""


def _find_panel(sample: Any, protein_key: str | None) -> _Panel:
    if not isinstance(sample, AnnData | MuData):
        raise TypeError(
            f"Each sample in `data` must be an AnnData or a MuData, got {type(sample).__name__}."
        )
    setup = discover_setup(sample, [SetupConfig(protein_key or keys.PROTEIN, keys.RNA)])
    if protein_key is not None:
        check_choice(protein_key, setup.get_protein_mapping(sample), description="`protein_key`")
    if isinstance(sample, MuData):
        check_choice(setup.protein_key, sample.mod, description="modality of proteins")
        protein_var = get_protein_var(sample, setup)
        return _Panel(protein_var, get_rna_var(sample, setup), sample, setup.protein_key)
    if setup.protein_key not in sample.obsm:
        check_size(sample.n_vars, "proteins", location="This AnnData, interpreted as proteins,")
        return _Panel(sample.var, pd.DataFrame(), sample)
    counts = get_protein_matrix(sample, setup)
    if not counts.is_named:
        raise ValueError(f"{counts.location} has no protein names. Store it as a DataFrame.")
    annotations = sample.uns.get(keys.ANTIBODIES, pd.DataFrame()).reindex(counts.features)
    return _Panel(annotations, get_rna_var(sample, setup), sample, setup.protein_key)


def _harmonize_names(tables: list[pd.DataFrame]) -> None:
    """Name each antibody by its target; where a target has several antibodies, also by a tag."""
    combined = pd.concat(tables, keys=range(len(tables)), names=["sample", "name"]).reset_index()
    combined["target_key"] = combined["target"].map(normalize_name)
    combined["antibody"] = combined.groupby("target_key")["target"].transform("first")
    reagent_targets = combined.drop_duplicates(["target_key", keys.CLONE, keys.CATALOG_NUMBER])[
        "target_key"
    ]
    duplicate_targets = combined["target_key"][combined.duplicated(["sample", "target_key"])]
    has_multiple_antibodies = combined["target_key"].isin(
        [*reagent_targets[reagent_targets.duplicated()], *duplicate_targets]
    )
    for _, rows in combined[has_multiple_antibodies].groupby("target_key"):
        target = rows["target"].iloc[0]
        tags = rows[[keys.CLONE, keys.CATALOG_NUMBER]].astype(object).where(lambda tag: tag != "")
        has_conflict = tags.nunique() > 1
        has_duplicate_target = rows["sample"].duplicated().any()
        tag = pd.Series(None, rows.index, object)
        for key in [
            *has_conflict.index[has_conflict],
            *([*tags, "barcode"] if has_duplicate_target else []),
        ]:
            tag = tag.where(tag.notna() | (rows[key] == ""), rows[key])
        names = pd.Series(
            [target if pd.isna(tag_value) else f"{target}:{tag_value}" for tag_value in tag],
            rows.index,
        )
        is_duplicate = rows.assign(new=names).duplicated(["sample", "new"], keep=False)
        combined.loc[rows.index, "antibody"] = names.where(~is_duplicate, rows[keys.ORIGINAL_NAME])
    for index, table in enumerate(tables):
        table["antibody"] = combined["antibody"][combined["sample"] == index].to_numpy()


def _write_annotations(panel: _Panel, table: pd.DataFrame, *, rename: bool) -> None:
    sample, key = panel.sample, panel.protein_key
    assert sample is not None
    names = pd.Index(table["antibody"].tolist()) if rename else table.index
    if key is not None and isinstance(sample, AnnData):
        # Masks and results have the same columns as the counts.
        for entry, values in list(sample.obsm.items()):
            if isinstance(values, pd.DataFrame) and set(values.columns) == set(table.index):
                sample.obsm[entry] = values.rename(
                    columns=dict(zip(table.index, names, strict=True))
                )
        sample.uns[keys.ANTIBODIES] = table.set_axis(names)
        return
    proteins = sample if key is None else sample.mod[key]
    proteins.var = proteins.var.assign(
        **{name: column.to_numpy() for name, column in table.items()}
    )
    if rename:
        proteins.var_names = names
        if isinstance(droplets := sample.uns.get(keys.EMPTY_DROPLETS), AnnData):
            new_names = dict(zip(table.index, names, strict=True))
            droplets.var_names = [new_names.get(name, name) for name in droplets.var_names]
        if key is not None:
            with suppress_warnings(MUDATA_WARNING_PATTERN):
                sample.update()


def annotate_antibodies(
    data: Container | Iterable[Container] | Mapping[Any, Container] | Iterable[str],
    *,
    species: Literal["human", "mouse"] | None = None,
    rename: bool = False,
    genes: Iterable[str] | None = None,
    protein_key: str | None = None,
    overwrite: bool = False,
    inplace: bool = True,
) -> pd.DataFrame:
    """Parse each antibody's target and gene from its name; find isotype controls and hashtags.

    Writes the columns to the proteins' `var`, or to ``uns["antibodies"]`` for proteins in `obsm`.

    Parameters
    ----------
    data
        One sample, a list or dict of samples, or a list of antibody names. An AnnData without
        proteins in `obsm` is interpreted as the protein modality.
    species
        By default it is inferred from the RNA's gene names and the antibody names.
    rename
        Replace the names by ``antibody``, so that :func:`totalvi.io.concat` joins the same
        antibodies. Rename before fitting: a model identifies proteins by name.
    genes
        The gene names to match. By default those of each sample's RNA.
    protein_key
        The modality or `obsm` entry with the proteins, if its key is nonstandard.
    overwrite
        Replace existing values of ``gene``, ``isotype_control``, ``hashtag`` and ``clone``. By
        default they are kept; an empty flag is inferred from the name.
    inplace
        If false, do not modify `data`.

    Returns
    -------
    A row for each antibody, also indexed by sample if there are several. ``target`` is the
    antigen's standard name. ``antibody`` is the same in every sample, and is ``"target:tag"`` where
    clones or catalog numbers differ, or a sample has the target twice. ``gene`` is empty if
    unknown, and ``gene_is_exact`` is false for an isoform, a complex or a carbohydrate.

    Examples
    --------
    >>> names = ["CD20_TotalSeqB", "CD3:UCHT1|CD3E|AHS0231|pAbO", "CD3:SK7|CD3E|AHS0033|pAbO"]
    >>> annotate_antibodies(names)[["antibody", "gene"]].to_numpy().tolist()
    [['CD20', 'MS4A1'], ['CD3:UCHT1', 'CD3E'], ['CD3:SK7', 'CD3E']]
    """
    check_choice(species or "human", ["human", "mouse"], description="`species`")
    is_single_sample = isinstance(data, AnnData | MuData | str)
    samples = (
        data if isinstance(data, Mapping) else dict(enumerate([data] if is_single_sample else data))
    )
    if not samples:
        raise ValueError("`data` is empty. Pass at least one sample or antibody name.")
    if all(isinstance(name, str) for name in samples.values()):
        panels, is_single_sample = (
            [_Panel(pd.DataFrame(index=list(samples.values())), pd.DataFrame())],
            True,
        )
    else:
        panels = [_find_panel(sample, protein_key) for sample in samples.values()]
    if genes is not None:
        rna_var = pd.DataFrame(index=list(genes))
        panels = [panel._replace(rna_var=rna_var) for panel in panels]
    for panel in panels:
        if duplicates := [
            name for name, count in Counter(panel.protein_var.index).items() if count > 1
        ]:
            raise ValueError(
                f"Duplicate antibody names: {format_names(duplicates)}. Make them unique."
            )
        if inplace and panel.sample is not None and panel.sample.is_view:
            raise ValueError(
                "`data` contains a view, which cannot be annotated. Pass a copy, or use "
                "`inplace=False`."
            )
    tables = [
        describe_antibodies(panel.protein_var, panel.rna_var, species, overwrite=overwrite)
        for panel in panels
    ]
    _harmonize_names(tables)
    for panel, table in zip(panels, tables, strict=True):
        if inplace and panel.sample is not None:
            _write_annotations(panel, table, rename=rename)
            counts = (table["gene"] != "").sum(), *table[["isotype_control", "hashtag"]].sum()
            logger.debug("Found %d antibodies with a gene, %d controls and %d hashtags.", *counts)
    return (
        tables[0]
        if is_single_sample
        else pd.concat(tables, keys=list(samples), names=["sample", None])
    )
