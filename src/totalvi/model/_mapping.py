"""Mapping a query onto a fitted reference."""

import os
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.names import check_choice
from totalvi.data import CellData, Container, SetupConfig
from totalvi.data.dataset import (
    MIN_EXPECTED_NONZERO_COUNT,
    ReferenceInfo,
    convert_indices_to_mask,
    read_ambient,
    read_query,
)
from totalvi.data.matrix import sum_by_group
from totalvi.data.setup import discover_setup
from totalvi.model._base import ModelBase
from totalvi.model._registry import get_setup, is_set_up
from totalvi.model._state import ModelState
from totalvi.model.scvi_interface._arguments import accept_scvi_arguments
from totalvi.module import TotalVIModule, extend_module, mask_genes
from totalvi.train import compute_log_depth_moments
from totalvi.train._devices import resolve_device


def _compute_min_detection_rate(module: TotalVIModule) -> NDArray[np.float64]:
    """Return each protein's fraction of nonzero counts under its lowest batch background."""
    background = module.protein_decoder.prior_mean.detach().exp()
    min_background = background.where(module.panels, torch.inf).amin(0).nan_to_num(posinf=0)
    return -np.expm1(-min_background.cpu().numpy().astype(np.float64))


@torch.no_grad()
def _initialize_query_batches(
    module: TotalVIModule, cells: CellData, reference_batch_count: int
) -> None:
    """Set the panels, library size priors and gene masks of the new batches before training."""
    schema, rna, batch_index = cells.schema, cells.arrays.rna, cells.arrays.batch_index
    new_batches = slice(reference_batch_count, None)
    module.panels[new_batches] = torch.from_numpy(
        ~convert_indices_to_mask(schema.absent_proteins[new_batches], len(schema.proteins))
    )
    if not cells.has_rna.any():
        return
    mean, standard_deviation = compute_log_depth_moments(cells)[1][:, new_batches]
    module.library_prior[new_batches] = torch.stack([mean, standard_deviation.log()], dim=1)

    # Mask zero-filled genes like missing ones; training would converge slowly on their zeros.
    totals = sum_by_group(
        sparse.csr_array(
            batch_index == np.arange(reference_batch_count, len(schema.batches))[:, None]
        ),
        rna,
    )
    baseline_frequencies = module.rna_decoder.output.bias.softmax(0).numpy()
    is_zero_filled = (totals == 0) & (
        totals.sum(1, keepdims=True) * baseline_frequencies >= MIN_EXPECTED_NONZERO_COUNT
    )
    is_absent = convert_indices_to_mask(schema.absent_genes[new_batches], len(schema.genes))
    mask_genes(module, torch.from_numpy(is_absent | is_zero_filled))


def _add_ambient(
    setup: SetupConfig, ambient: Any, cells: CellData, reference: TotalVIModule
) -> SetupConfig:
    """Return the query's `setup` with the levels of `ambient`, under the model's batch names."""
    if reference.protein_decoder.calibration is None:
        raise ValueError(
            "`ambient` requires a reference with a background model, but `reference_model` has "
            "`recipe='paper'` or was saved before version 0.4. Fit it again, or omit `ambient`."
        )
    renamed_batches = next(reversed(cells.schema.renamed_batches.values()))
    levels = read_ambient(ambient, setup, cells)
    return replace(
        setup, ambient={renamed_batches.get(batch, batch): row for batch, row in levels.items()}
    )


def resolve_reference[Model: ModelBase](
    model_class: type[Model], reference: str | os.PathLike[str] | Model
) -> Model:
    """Return `reference` as a model, loading it if it is a path."""
    if isinstance(reference, str | os.PathLike):
        return model_class.load(reference, adata=False, accelerator="cpu")
    if not isinstance(reference, model_class):
        raise TypeError(
            "`reference_model` must be a `totalvi.TOTALVI` or the directory of a saved one, got "
            f"{type(reference).__module__}.{type(reference).__name__}."
        )
    return reference


class MappingMixin(ModelBase):
    """`load_query_data`."""

    @classmethod
    @accept_scvi_arguments
    def load_query_data(
        cls,
        adata: Container,
        reference_model: str | os.PathLike[str] | Self,
        *,
        batch_key: str | None = None,
        rna_layer: str | None = None,
        protein_layer: str | None = None,
        protein_key: str | None = None,
        protein_mask_key: str | None = None,
        override_missing_proteins: bool | None = None,
        keep_protein_only: bool | None = None,
        ambient: Any = None,
        accelerator: str = "auto",
        device: int | str = "auto",
    ) -> Self:
        """Return a model that extends a reference to a query. Call its `train` next.

        Training fits an encoder for the query, and the effects of its new batches and categories.
        All other weights are frozen, so the embedding of the reference's cells is unchanged.
        Neither `adata` nor `reference_model` is modified.

        Parameters
        ----------
        adata
            An AnnData or a MuData of raw counts. It needs no setup. Genes and proteins are matched
            by name; some may be missing or extra, and there may be no protein at all.
        reference_model
            A trained model, or the directory that it was saved in. Its data is not needed.
        batch_key
            The query's batch column. By default the reference's; without such a column, the query
            is one batch, ``"query"``. A name that occurs in the reference denotes that batch.
        rna_layer, protein_layer
            The layers with the counts. By default the reference's if present, or else `.X`.
        protein_key
            The modality or `obsm` entry with the proteins, if its name is nonstandard.
        protein_mask_key
            As in :meth:`setup_mudata`. By default the reference's, if present.
        override_missing_proteins
            Treat a protein that is zero in a whole batch as measured. By default the reference's
            value.
        keep_protein_only
            As in set-up. By default as in the reference.
        ambient
            The query's empty droplets, as in :meth:`setup_mudata`. They determine the background of
            a protein that has no negative cells in a new batch.
        accelerator, device
            The accelerator and device to move the model to.

        Returns
        -------
        A new, untrained model of the query.

        Examples
        --------
        >>> query = mdata["rna"].copy()
        >>> query.obs["batch"] = "new"
        >>> mapped = tv.TOTALVI.load_query_data(query, model)
        >>> mapped.train(max_epochs=3, enable_progress_bar=False)
        """
        reference = resolve_reference(cls, reference_model)
        if not reference.is_trained:
            raise RuntimeError("`reference_model` is not trained. Call its `train()` first.")

        arguments = {
            "batch_key": batch_key or (get_setup(adata).batch_key if is_set_up(adata) else None),
            "rna_layer": rna_layer,
            "protein_layer": protein_layer,
            "protein_mask_key": protein_mask_key,
            "zeros_are_counts": override_missing_proteins,
            "keep_protein_only": keep_protein_only,
        }
        previous_setups = [reference.setup, *reference.previous_setups]
        if protein_key is None:
            setup = reference._discover_setup(adata)
        else:
            setup = discover_setup(
                adata, [replace(previous_setups[0], protein_key=protein_key), *previous_setups]
            )
            check_choice(protein_key, setup.get_protein_mapping(adata), description="`protein_key`")
        overrides: dict[str, Any] = {
            name: value for name, value in arguments.items() if value is not None
        }
        setup = replace(setup, **overrides, labels_key=None)
        reference_info = ReferenceInfo(
            reference.schema,
            digest=reference._counts_digest,
            has_batches=reference.setup.batch_key is not None,
            detection=_compute_min_detection_rate(reference.module),
            masks_proteins=reference.module.config.masks_proteins,
        )
        cells = read_query(adata, setup, reference_info)
        if ambient is not None:
            setup = _add_ambient(setup, ambient, cells, reference.module)

        level_counts = list(map(len, cells.schema.levels))
        reference_batch_count = len(reference.schema.batches)
        module = extend_module(reference.module, level_counts)
        if level_counts[0] > reference_batch_count:
            _initialize_query_batches(module, cells, reference_batch_count)
        quality = reference.imputation_quality
        state = ModelState(
            module=module.to(resolve_device(accelerator, device)),
            schema=cells.schema,
            setup=setup,
            previous_setups=previous_setups,
            seed=reference.seed,
            prototypes=reference._get_prototypes(),
            imputation_quality=quality.assign(r=quality["r_from_rna"]),
            is_trained=level_counts == reference.module.dimensions.level_counts,
        )
        model = cls._create_from_state(state, adata, cells)
        for name, attachment in reference.attachments.items():
            setattr(model, name, attachment)
        return model
