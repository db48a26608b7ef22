"""The analyses of `totalvi run` after the fit, and their output files."""

import logging
from argparse import Namespace
from collections.abc import Callable
from itertools import count
from pathlib import Path

import matplotlib
import pandas as pd
from mudata import MuData

import totalvi as tv
from totalvi._utils.csv import write_csv
from totalvi._utils.hdf5 import write_hdf5
from totalvi.cli._batches import get_primary_modality
from totalvi.cli._study import compare_study
from totalvi.data import keys
from totalvi.data.dataset import read_groups
from totalvi.data.setup import has_column
from totalvi.tl._map_query import get_prediction_key

logger = logging.getLogger(__name__)


def _find_unused_key(mdata: MuData, key: str) -> str:
    """Return `key`, with a number if the input already has that column."""
    candidates = (key + f"_{number}" * (number > 1) for number in count(1))
    unused_key = next(name for name in candidates if not has_column(mdata, name))
    if unused_key != key:
        logger.info("The input's %r is kept; the new column is %r.", key, unused_key)
    return unused_key


def _write_cell_table(table: pd.DataFrame, model: "tv.TOTALVI", path: Path) -> None:
    write_csv(table.reindex(model.obs_names).rename_axis("barcode"), path, index=True)


def _collect_cell_columns(mdata: MuData) -> pd.DataFrame:
    global_obs = mdata.obs[[name for name in mdata.obs if name.partition(":")[0] not in mdata.mod]]
    umap = pd.DataFrame(mdata.obsm[keys.UMAP], mdata.obs_names, ["UMAP1", "UMAP2"])
    cells = pd.concat([global_obs, umap, get_primary_modality(mdata).obs], axis=1)
    return cells.loc[:, ~cells.columns.duplicated()]


def run_analyses(
    arguments: Namespace,
    model: "tv.TOTALVI",
    mdata: MuData,
    outputs: dict[str, Path],
    *,
    log_step: Callable[[str], None],
    offload_layers: Callable[[MuData, str], None],
) -> None:
    """Write the tables, the data and the report to `outputs`."""
    # These steps have the highest peak memory, so they precede the neighbor graphs.
    log_step("Denoising and imputing")
    has_proteins = keys.PROTEIN in mdata.mod and mdata[keys.PROTEIN].n_vars > 0
    tv.tl.impute(model)
    offload_layers(mdata, "imputed.h5ad")
    tv.tl.denoise(model)
    _write_cell_table(mdata[keys.PROTEIN].to_df(keys.DENOISED), model, outputs["denoised"])
    offload_layers(mdata, "denoised.h5ad")
    log_step("Clustering")
    cluster_key = _find_unused_key(mdata, keys.CLUSTER)
    tv.tl.cluster(
        mdata, resolution=arguments.resolution, key_added=cluster_key, seed=arguments.seed
    )

    log_step("Checking antibodies, and finding markers and cell types")
    tables = {"antibodies": tv.tl.antibody_qc(model)} if has_proteins else {}
    group_key, de = arguments.groupby or cluster_key, None
    if arguments.groupby is None and arguments.reference is not None and model.schema.labels:
        group_key = get_prediction_key(model)
    if len(read_groups(mdata, group_key, model.obs_names).categories) > 1:
        de = model.differential_expression(groupby=group_key, sample_key=arguments.donor_key)
        tables["markers"] = tv.tl.markers(model, groupby=group_key, de=de)
    cell_type_key = _find_unused_key(mdata, keys.CELL_TYPE)
    tables["cell_types"] = tv.tl.annotate_cell_types(
        model,
        groupby=group_key,
        key_added=cell_type_key,
        antibodies=tables.get("antibodies"),
    )
    if arguments.condition_key is not None:
        log_step("Comparing conditions")
        tables |= compare_study(arguments, model, mdata, group_key)

    log_step("Writing")
    for name, table in tables.items():
        write_csv(table, outputs[name])
    _write_cell_table(_collect_cell_columns(mdata), model, outputs["cells"])
    write_hdf5(outputs["data"], mdata)
    matplotlib.use("Agg")
    tv.report(
        model,
        None,
        outputs["report"],
        groupby=group_key,
        de=de,
        antibodies=tables.get("antibodies"),
        cell_types=tables["cell_types"],
        cell_type_key=cell_type_key,
        conditions=tables.get("conditions"),
        abundance=tables.get("abundance"),
        title=f"CITE-seq report: {', '.join(arguments.names)}",
    )
