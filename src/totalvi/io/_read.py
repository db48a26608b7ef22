"""Reading of a pipeline's output files into a MuData."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from anndata import AnnData
from mudata import MuData

from totalvi._utils.hints import format_protein_argument
from totalvi._utils.input_paths import record_input_paths
from totalvi._utils.warning_filters import MUDATA_WARNING_PATTERN, suppress_warnings
from totalvi.data import Container, keys
from totalvi.data.setup import has_column
from totalvi.io._annotations import copy_annotations
from totalvi.io._barcodes import align_barcodes, check_antibody_coverage, merge_antibodies
from totalvi.io._droplets import is_unfiltered, select_cell_barcodes, select_empty_droplets
from totalvi.io._modalities import describe_modalities, split_modalities
from totalvi.io._sample_labels import label_libraries, match_sample_tags
from totalvi.io._source import Source, open_source, translate_errors
from totalvi.io.formats._table import Table

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


class _SourceModalities(NamedTuple):
    """The modalities of a source's matrix, and those of its raw matrix if it has one."""

    path: Path
    cells: dict[str, AnnData]
    raw: dict[str, AnnData]


def _is_normalized(protein: AnnData) -> bool:
    return keys.NORMALIZED in protein.var and bool(protein.var[keys.NORMALIZED].any())


def _split_source(
    source: Source, axes: list[pd.Index], *, as_protein: bool = False
) -> _SourceModalities:
    """Split a source by modality, and replace normalized antibodies by the raw matrix's counts."""
    with translate_errors(source.path):
        modalities = split_modalities(source.content, axes, as_protein=as_protein)
        raw = (
            {} if source.raw is None else split_modalities(source.raw, axes, as_protein=as_protein)
        )
        for name in sorted(modalities.keys() & raw.keys() - {keys.RNA}):
            if _is_normalized(adata := modalities[name]) and not _is_normalized(raw[name]):
                adata.X = raw[name][adata.obs_names, adata.var_names].X.copy()
                adata.var[keys.NORMALIZED] = False
                logger.info("Replaced Space Ranger's normalized %s by the raw counts.", name)
    return _SourceModalities(source.path, modalities, raw)


def _check_not_normalized(source: _SourceModalities) -> None:
    if _is_normalized(source.cells[keys.PROTEIN]):
        raise ValueError(
            f"The antibody values in {source.path} are normalized by Space Ranger's isotype "
            "normalization, and are not counts. Pass the `outs` directory with the raw matrix, or "
            f"raw_feature_bc_matrix.h5 {format_protein_argument()}. If the counts have been "
            "restored, set var['normalized'] to False."
        )


def _add_proteins(
    modalities: dict[str, AnnData], main_source: Source, protein_sources: list[Source]
) -> list[_SourceModalities]:
    """Add the antibodies of `protein_sources` to `modalities`; return sources with proteins."""
    if keys.RNA not in modalities:
        raise ValueError(
            f"{main_source.path} has no genes: it contains {describe_modalities(modalities)}. "
            f"Pass the RNA first, and the antibodies {format_protein_argument()}."
        )
    barcodes = modalities[keys.RNA].obs_names
    split_sources = [
        _split_source(protein_source, [barcodes], as_protein=True)
        for protein_source in protein_sources
    ]
    for source in split_sources:
        if not source.cells.keys() & {keys.PROTEIN, keys.HASHTAGS}:
            raise ValueError(
                f"{source.path} has no antibodies: it contains "
                f"{describe_modalities(source.cells)}. Pass the RNA first, and the antibodies "
                f"{format_protein_argument()}."
            )
    cells = select_cell_barcodes(
        modalities[keys.RNA], is_named_unfiltered=main_source.is_named_unfiltered
    )
    for name in (keys.PROTEIN, keys.HASHTAGS):
        if selected_sources := [source for source in split_sources if name in source.cells]:
            tables = [
                align_barcodes(selected_source.cells[name], barcodes, selected_source.path.name)
                for selected_source in selected_sources
            ]
            if name in modalities:
                description = describe_modalities({name: modalities[name]})
                logger.info("`protein` replaces the %s.", description)
            modalities[name] = merge_antibodies(tables, barcodes)
            check_antibody_coverage(
                modalities[name], cells, [source.path for source in selected_sources]
            )
    return [source for source in split_sources if keys.PROTEIN in source.cells]


def _find_droplets(
    main_source: Source,
    main_modalities: _SourceModalities,
    antibody_modalities: list[_SourceModalities],
    modalities: dict[str, AnnData],
) -> AnnData | None:
    rna, cells = modalities[keys.RNA], None
    if keys.RNA in main_modalities.raw:
        rna, cells = main_modalities.raw[keys.RNA], rna.obs_names
        if main_source.multi_samples is not None:
            cells = cells.union(main_source.multi_samples.index)
    elif isinstance(main_source.content, MuData) or not is_unfiltered(
        rna, is_named_unfiltered=main_source.is_named_unfiltered
    ):
        return None
    else:
        logger.warning(
            "Most of these barcodes are not cells; `totalvi.pp.filter_cells` removes them."
        )
    tables = [(source.cells | source.raw)[keys.PROTEIN] for source in antibody_modalities]
    return select_empty_droplets(rna, tables, modalities[keys.PROTEIN].var_names, cells)


def _write_samples(mdata: MuData, source: Source) -> None:
    """Write ``obs["sample"]``, unless the file already has a sample or batch column."""
    if has_column(mdata, keys.SAMPLE) or has_column(mdata, keys.BATCH):
        return
    labels = match_sample_tags(mdata.obs_names, source.sample_tags)
    if labels is None and source.multi_samples is not None:
        labels = source.multi_samples.reindex(mdata.obs_names)
        labels = labels if labels.nunique() > 1 else None
    if labels is None:
        labels = label_libraries(mdata.obs_names, source.library_names)
    if labels is not None:
        mdata.obs[keys.SAMPLE] = labels.astype("category")
        logger.info(
            "obs['sample'] has %d samples; %d cells are unassigned.",
            *(labels.nunique(), labels.isna().sum()),
        )


def _assemble_mudata(modalities: dict[str, AnnData], content: Container | Table) -> MuData:
    source_modalities = content.mod if isinstance(content, MuData) else {}
    if len(source_modalities) == len(modalities) and all(
        source_modalities.get(name) is modality for name, modality in modalities.items()
    ):
        return content
    with suppress_warnings(MUDATA_WARNING_PATTERN):
        mdata = MuData(modalities)
    if isinstance(content, MuData):
        copy_annotations(
            {key: getattr(content, key) for key in ("obs", "obsm", "obsp", "uns")},
            source_modalities,
            mdata,
        )
    return mdata


def read(
    path: PathLike, *, protein: PathLike | Iterable[PathLike] | None = None, backed: bool = False
) -> MuData:
    r"""Read one run's counts, as its pipeline wrote them.

    Parameters
    ----------
    path
        A Cell Ranger .h5 file, a matrix directory, an ``outs`` directory, or a tar or zip archive
        of one; an .h5mu or .h5ad file or a zarr store; the output of BD Rhapsody, CITE-seq-Count,
        kb, alevin-fry or Parse; or a text or .xlsx table in either orientation.
    protein
        The antibody counts, in any of those formats, if they are not in `path`. They are joined by
        barcode, with or without ``-1``. Several files are joined by protein name.
    backed
        Leave `X` and the layers of an .h5ad, .h5mu or zarr store on disk. `raw` and graphs are not
        read, and genes and proteins must already be stored separately.

    Returns
    -------
    The modalities ``"rna"`` and ``"prot"``, or the one that is present, and ``"hto"`` for any
    hashtags. Isotypes are marked in the proteins' ``var["isotype_control"]``. With a raw matrix,
    ``uns["empty_droplets"]`` is the input for ``ambient=``. If the file contains several libraries
    or sample tags, ``obs["sample"]`` has their names, with NaN for unassigned cells.

    Examples
    --------
    >>> _ = Path("rna.csv").write_text("gene,AAAC-1,GGGT-1\nCD4,0,3\nLYZ,9,0\n")
    >>> _ = Path("adt.csv").write_text("barcode;CD4\nGGGT;250\nAAAC;12\n")
    >>> read("rna.csv", protein="adt.csv")["prot"].to_df()
              CD4
    AAAC-1   12.0
    GGGT-1  250.0
    """
    protein_paths = [protein] if isinstance(protein, str | os.PathLike) else list(protein or ())
    paths = [Path(input_path).expanduser() for input_path in (path, *protein_paths)]
    for input_path in paths:
        if not input_path.exists():
            raise FileNotFoundError(f"{input_path} does not exist. Check the path.")
    main_source = open_source(paths[0], backed=backed)
    protein_sources = list(map(open_source, paths[1:]))
    main_modalities = _split_source(
        main_source, [axis for protein_source in protein_sources for axis in protein_source.axes]
    )
    modalities = dict(main_modalities.cells)
    antibody_modalities = (
        _add_proteins(modalities, main_source, protein_sources) if protein_sources else []
    )
    if not modalities.keys() & {keys.RNA, keys.PROTEIN}:
        raise ValueError(
            f"{main_source.path} has no genes and no proteins: it contains "
            f"{describe_modalities(modalities)}. Read the RNA matrix, and pass hashtags "
            f"{format_protein_argument()}."
        )
    if keys.PROTEIN in modalities:
        for source_modalities in antibody_modalities or [main_modalities]:
            _check_not_normalized(source_modalities)
    if not {keys.RNA, keys.PROTEIN} <= modalities.keys():
        logger.warning(
            "%s contains only %s. To fit a model, pass the RNA first and antibodies as `protein`.",
            main_source.path.name,
            describe_modalities(modalities),
        )
    mdata = _assemble_mudata(modalities, main_source.content)
    with translate_errors(main_source.path):
        _write_samples(mdata, main_source)
    if not backed and {keys.RNA, keys.PROTEIN} <= modalities.keys():
        droplets = _find_droplets(
            main_source, main_modalities, antibody_modalities or [main_modalities], modalities
        )
        if droplets is not None:
            mdata.uns[keys.EMPTY_DROPLETS] = droplets
    record_input_paths(mdata, paths)
    return mdata
