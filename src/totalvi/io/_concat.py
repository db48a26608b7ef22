"""Concatenation of samples whose antibody panels may differ."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from itertools import combinations
from pathlib import Path
from typing import Any, Literal

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.files import check_not_input, write_atomically
from totalvi._utils.hdf5 import create_hdf5
from totalvi._utils.input_paths import find_input_paths
from totalvi._utils.limits import check_size
from totalvi._utils.names import check_choice, format_label, format_names
from totalvi._utils.warning_filters import MUDATA_WARNING_PATTERN, suppress_warnings
from totalvi.data import Container, SetupConfig, keys
from totalvi.data.dataset import check_case_variants, check_shared_genes
from totalvi.data.matrix import NamedMatrix
from totalvi.data.setup import is_on_disk
from totalvi.io._backed import open_backed
from totalvi.io._sample import Sample, convert_to_sample
from totalvi.io._sample_labels import RUN_SPECIFIC_LABEL

logger = logging.getLogger(__name__)


def _name_samples(samples: Mapping[Any, Container] | Iterable[Container]) -> dict[str, Container]:
    if isinstance(samples, AnnData | MuData | str):
        raise TypeError(
            "`samples` must be a list of samples or a dict from names to samples, got "
            f"{type(samples).__name__}."
        )
    if not isinstance(samples, Mapping):
        samples = {f"sample{index + 1}": sample for index, sample in enumerate(samples)}
    samples_by_name = {format_label(name): sample for name, sample in samples.items()}
    if not samples_by_name or len(samples_by_name) < len(samples):
        raise ValueError(
            f"`samples` must contain at least one sample, with unique names, got {list(samples)}."
        )
    return samples_by_name


def _intersect_genes(samples: Mapping[str, Sample]) -> pd.Index:
    genes = {name: sample.rna.var_names for name, sample in samples.items()}
    smallest_sample = min(genes, key=lambda name: len(genes[name]))
    shared_genes = next(iter(genes.values()))
    for name, names in genes.items():
        check_shared_genes(
            genes[smallest_sample], names, owner=repr(smallest_sample), other=repr(name)
        )
        shared_genes = shared_genes[shared_genes.isin(names)]
    check_shared_genes(
        genes[smallest_sample], shared_genes, owner=repr(smallest_sample), other="all samples"
    )
    if dropped_count := len(reduce(pd.Index.union, genes.values())) - len(shared_genes):
        logger.info(
            "Kept the %d genes that all samples have, and dropped %d.",
            len(shared_genes),
            dropped_count,
        )
    return shared_genes


def _join_panels(panels: list[pd.Index], join: str) -> pd.Index:
    unique_panels = [pd.Index(panel) for panel in dict.fromkeys(map(tuple, panels)) if panel]
    if not unique_panels:
        raise ValueError(
            "No sample has proteins. If their key is nonstandard, pass it as `protein_key`."
        )
    for first, second in combinations(unique_panels, 2):
        check_case_variants(first, second)
    union = unique_panels[0].append(unique_panels[1:]).unique()
    intersection = union[np.all([union.isin(panel) for panel in unique_panels], axis=0)]
    if intersection.empty:
        examples = " and ".join(format_names(panel, 2) for panel in unique_panels[:2])
        message = f"No protein is in every panel; the first two have {examples}."
        if join == "intersection":
            raise ValueError(
                f"{message} Match the spellings with `totalvi.pp.annotate_antibodies`, or use "
                "`join='union'`."
            )
        logger.warning("%s `totalvi.pp.annotate_antibodies` can match their spellings.", message)
    return union if join == "union" else intersection


def _check_clones_match(samples: Iterable[Sample]) -> None:
    tables = [sample.protein.var for sample in samples]
    for key in (keys.CLONE, keys.CATALOG_NUMBER):
        columns = [table[key].astype(object) for table in tables if key in table]
        if columns:
            value_counts = pd.concat(columns).loc[lambda tag: tag != ""].groupby(level=0).nunique()
            if len(conflicting_names := value_counts.index[value_counts > 1]):
                raise ValueError(
                    f"The samples differ in var[{key!r}] for {format_names(conflicting_names)}, "
                    "so these are different antibodies. Pass all the samples to one call of "
                    "`totalvi.pp.annotate_antibodies`, with `rename=True`."
                )


def _write_batch_labels(rna: AnnData, name: str, key: str) -> None:
    """Write batch labels to ``rna.obs[key]``. Existing batches stay distinct and keep names."""
    labels = pd.Series(name, index=rna.obs_names)
    if key in rna.obs:
        original_labels = rna.obs[key].astype(object).map(format_label, na_action="ignore")
        rna.obs[f"{key}_in_sample"] = original_labels.astype("category")
        if original_labels.nunique() > 1:
            labels = original_labels.map(lambda value: f"{name}-{value}", na_action="ignore")
    rna.obs[key] = labels.astype("category")


def _complete_sample_labels(samples: Mapping[str, Sample]) -> None:
    """Add ``obs["sample"]`` to all `samples` if any has it; keep run-specific labels distinct."""
    columns = {
        name: sample.rna.obs[keys.SAMPLE].astype(object)
        for name, sample in samples.items()
        if keys.SAMPLE in sample.rna.obs
    }
    input_counts = Counter(label for column in columns.values() for label in set(column.dropna()))
    ambiguous_labels = [
        label
        for label, count in input_counts.items()
        if count > 1 and RUN_SPECIFIC_LABEL.fullmatch(str(label))
    ]
    for name, sample in samples.items() if columns else ():
        if name not in columns:
            sample.rna.obs[keys.SAMPLE] = name
        elif ambiguous_labels:
            prefixed_labels = {label: f"{name}-{label}" for label in ambiguous_labels}
            sample.rna.obs[keys.SAMPLE] = columns[name].replace(prefixed_labels)


def _check_samples(
    samples: Mapping[str, Sample], batch_key: str, **requested_keys: str | None
) -> None:
    """Raise for a key that no sample has or a duplicate batch name. Log dropped layers."""
    sample_values = samples.values()
    for argument, key in requested_keys.items():
        if key is not None and all(
            getattr(sample.setup, argument) != key for sample in sample_values
        ):
            raise ValueError(f"No sample has {key!r}, which was passed as `{argument}`.")
    batches = pd.Index(
        [name for sample in sample_values for name in sample.rna.obs[batch_key].cat.categories]
    )
    if not batches.is_unique:
        raise ValueError(
            f"Two samples have the batch {format_names(batches[batches.duplicated()])} in "
            f"obs[{batch_key!r}]. Rename one."
        )
    for modality in (
        [sample.rna for sample in sample_values],
        [sample.protein for sample in sample_values],
    ):
        layers = [set(adata.layers) - {None} for adata in modality if adata.n_vars] or [set()]
        if dropped_layers := set.union(*layers) - set.intersection(*layers):
            logger.warning(
                "Dropped the layers %s, which not all samples have. Store the counts in the same "
                "layer in each sample, and pass a mask's key as `protein_mask_key`.",
                format_names(sorted(dropped_layers)),
            )


def _convert_object_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Convert the string and object columns of `table` to dtypes that HDF5 can store."""
    for key, column in table.items():
        if pd.api.types.is_string_dtype(column.dtype):
            if pd.api.types.infer_dtype(column) == "boolean":
                table[key] = column.astype("boolean")
            else:
                table[key] = column.map(format_label, na_action="ignore").astype("category")
    return table


def _stack_proteins(samples: list[Sample], cells: pd.Index, panel: pd.Index) -> AnnData:
    proteins = [sample.protein for sample in samples if sample.protein.n_vars]

    def stack_layer(layer: str | None) -> NDArray[np.float32]:
        values, start = np.empty((len(cells), len(panel)), np.float32), 0
        for sample in samples:
            table = sample.protein.to_df(layer if sample.protein.n_vars else None)
            values[start : start + len(table)] = table.reindex(columns=panel).to_numpy(np.float32)
            start += len(table)
        return values

    var = pd.concat([protein.var for protein in proteins]).groupby(level=0).first()
    return AnnData(
        stack_layer(None),
        obs=pd.DataFrame(index=cells),
        var=_convert_object_columns(var.reindex(panel)),
        layers={
            key: stack_layer(key)
            for key in filter(None, proteins[0].layers)
            if all(key in protein.layers for protein in proteins)
        },
    )


def _check_output_path(path: Path, inputs: Iterable[Container], *, overwrite: bool) -> None:
    if path.suffix.lower() != ".h5mu":
        raise ValueError(f"`path` must end in .h5mu, got {path.name!r}.")
    check_not_input(path, find_input_paths(*inputs))
    if path.exists() and not overwrite:
        raise FileExistsError(
            f"{path} already exists. Choose another `path`, or pass `overwrite=True`."
        )


def _select_genes(rna: AnnData, genes: pd.Index, *, with_matrices: bool) -> AnnData:
    if not with_matrices:
        return AnnData(obs=rna.obs[[]], var=rna.var.loc[genes])
    return (rna.to_memory() if is_on_disk(rna) else rna)[:, genes]


def _iterate_rna_chunks(
    samples: Mapping[str, AnnData], layer: str | None, genes: pd.Index
) -> Iterator[sparse.csr_array]:
    for name, rna in samples.items():
        matrix = NamedMatrix(rna.layers[layer], rna.obs_names, rna.var_names, f"sample {name!r}")
        columns = rna.var_names.get_indexer(genes)
        for _, window, _ in matrix.iterate_windows(np.arange(rna.n_obs)):
            chunk = sparse.csr_array(window.values)
            yield chunk if rna.var_names.equals(genes) else chunk[:, columns].sorted_indices()


def _write_joined(path: Path, joined: MuData, rna_samples: Mapping[str, AnnData]) -> None:
    """Write `joined`, whose RNA has no matrices, and stream them from `rna_samples`."""
    layer_sets = [
        {layer for layer, values in rna.layers.items() if values is not None}
        for rna in rna_samples.values()
    ]
    with write_atomically(path) as temporary_path, create_hdf5(temporary_path, joined) as writer:
        for layer in set.intersection(*layer_sets or [set()]):
            if layer is not None and "/" in layer:
                raise ValueError(f"`path` does not support '/' in the RNA layer name {layer!r}.")
            genes = joined[keys.RNA].var_names
            writer.write_sparse_chunks(
                f"mod/{keys.RNA}/" + ("X" if layer is None else f"layers/{layer}"),
                _iterate_rna_chunks(rna_samples, layer, genes),
                len(genes),
                np.result_type(*(rna.layers[layer].dtype for rna in rna_samples.values())),
            )


def concat(
    samples: Mapping[Any, Container] | Iterable[Container],
    *,
    join: Literal["union", "intersection"] = "union",
    batch_key: str = keys.BATCH,
    protein_key: str | None = None,
    protein_mask_key: str | None = None,
    path: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> MuData:
    """Concatenate samples into one MuData, matching genes and proteins by name.

    Parameters
    ----------
    samples
        MuData or AnnData objects, with or without proteins: a dict by name, or a list, whose
        samples are named ``"sample1"`` and so on. They are not modified.
    join
        Keep the union or the intersection of the protein panels. Samples without proteins are
        excluded from the intersection. Genes are always intersected.
    batch_key
        The `obs` column for each cell's sample. If a sample has that column, its values move to
        ``"{batch_key}_in_sample"``, and multiple values become batches ``"{sample}-{value}"``.
    protein_key
        The modality or `obsm` entry with the proteins, if its key is nonstandard.
    protein_mask_key
        The layer or `obsm` entry with the mask of measured values, in the samples that have one.
    path
        Write the result to this .h5mu file, and return it backed. The RNA is copied in chunks and
        stored as CSR, so that of backed samples is never in memory as a whole.
    overwrite
        Replace an existing file at `path`, unless it is the file of a sample.

    Returns
    -------
    The modalities ``"rna"`` and ``"prot"``, with the same cells. A protein is NaN where it was not
    measured, and ``prot.varm["measured"]`` has a column for each sample's panel. All cell
    annotations are in ``rna.obs``, and the batch is also in the global `obs`. Layers that all
    samples have are kept; embeddings, graphs, `uns`, `raw` and other modalities are dropped. If
    any barcode is in two samples, all barcodes get the suffix ``"-{sample}"``. If any input has
    ``obs["sample"]``, the other inputs get their name in that column, and labels such as
    ``"SampleTag01_hs"`` or ``"library1"`` that two inputs share get the prefix ``"{sample}-"``.

    Examples
    --------
    >>> import totalvi as tv
    >>> cite = tv.datasets.simulate(60, 20, 4, n_batches=1)
    >>> joined = concat({"cite": cite[:40], "rna_only": cite["rna"][40:]})
    >>> joined["prot"].to_df().notna().groupby(joined.obs["batch"], observed=True).sum().iloc[:, 0]
    batch
    cite        40
    rna_only     0
    Name: protein1, dtype: int64
    """
    check_choice(join, ["union", "intersection"], description="`join`")
    requested_setup = SetupConfig(
        protein_key or keys.PROTEIN, keys.RNA, protein_mask_key=protein_mask_key
    )
    inputs, parsed_samples = _name_samples(samples), {}
    for name, sample in inputs.items():
        try:
            parsed_samples[name] = convert_to_sample(sample, requested_setup)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In sample {name!r}: {error}") from error
        _write_batch_labels(parsed_samples[name].rna, name, batch_key)
    _complete_sample_labels(parsed_samples)
    _check_samples(
        parsed_samples, batch_key, protein_key=protein_key, protein_mask_key=protein_mask_key
    )
    output_path = None if path is None else Path(path).expanduser()
    if output_path is not None:
        _check_output_path(output_path, inputs.values(), overwrite=overwrite)
    check_size(
        sum(parsed.rna.n_obs for parsed in parsed_samples.values()),
        "cells",
        location="The concatenated data",
    )
    _check_clones_match(parsed_samples.values())
    panel = _join_panels([parsed.protein.var_names for parsed in parsed_samples.values()], join)
    if rna_only_names := [
        name for name, parsed in parsed_samples.items() if not parsed.protein.n_vars
    ]:
        logger.warning(
            "No proteins found in %s, which is joined as RNA only.", format_names(rna_only_names)
        )

    first_barcodes, *other_barcodes = (parsed.rna.obs_names for parsed in parsed_samples.values())
    is_unique = first_barcodes.append(other_barcodes).is_unique
    if not is_unique:
        logger.info("Appended the sample name to all barcodes, because some are in two samples.")
    obs = _convert_object_columns(
        pd.concat(
            parsed.rna.obs if is_unique else parsed.rna.obs.add_suffix(f"-{name}", axis=0)
            for name, parsed in parsed_samples.items()
        )
    )
    protein = _stack_proteins(list(parsed_samples.values()), obs.index, panel)
    modalities = {keys.PROTEIN: protein}
    if rna_samples := {
        name: parsed for name, parsed in parsed_samples.items() if parsed.rna.n_vars
    }:
        genes = _intersect_genes(rna_samples)
        rna = anndata.concat(
            {
                name: _select_genes(parsed.rna, genes, with_matrices=path is None)
                for name, parsed in rna_samples.items()
            },
            merge="same",
            index_unique=None if is_unique else "-",
        )
        rna.obs = obs.loc[rna.obs_names]
        modalities = {keys.RNA: rna, **modalities}
    if len(rna_samples) < len(parsed_samples):
        protein.obs = obs
    protein.varm[keys.MEASURED] = pd.DataFrame(
        {name: panel.isin(parsed.protein.var_names) for name, parsed in parsed_samples.items()},
        index=panel,
    )
    with suppress_warnings(MUDATA_WARNING_PATTERN):
        joined = MuData(modalities)
    joined.obs[batch_key] = obs[batch_key]
    if any(
        isinstance(container, MuData) and keys.SAMPLE in container.obs
        for container in inputs.values()
    ):
        joined.obs[keys.SAMPLE] = obs[keys.SAMPLE]
    if output_path is None:
        return joined
    _write_joined(output_path, joined, {name: parsed.rna for name, parsed in rna_samples.items()})
    with suppress_warnings(MUDATA_WARNING_PATTERN):
        return open_backed(output_path)
