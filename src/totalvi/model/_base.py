"""The base class of the model's mixins."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import pandas as pd
import scvi
from anndata import AnnData
from mudata import MuData
from scvi.model.base import BaseModelClass

from totalvi._utils.names import format_names, get_indices, to_name_list
from totalvi.data import CellData, Container, Schema, SetupConfig, read_cells
from totalvi.data.dataset import select_remaining_cells
from totalvi.data.setup import discover_setup, has_counts
from totalvi.model._context import DataArgument, DataContext
from totalvi.model._prototypes import Prototypes, build_prototypes
from totalvi.model._registry import get_setup, is_set_up
from totalvi.model._state import SPLIT_NAMES, ModelState
from totalvi.model.posterior._sampler import Posterior
from totalvi.model.scvi_interface._manager import create_manager
from totalvi.module import TotalVIModule

logger = logging.getLogger(__name__)

_INTERNAL_ATTRIBUTES = {f"{name}_" for name in (*SPLIT_NAMES, "history", "is_trained", "registry")}
_INTERNAL_ATTRIBUTES |= {"get_normalized_function_name_", "run_id_", "run_name_"}


def resolve_seed(seed: int | None) -> int:
    """Return `seed`, or else `scvi.settings.seed`, or else 0."""
    resolved_seed = next(
        candidate for candidate in (seed, scvi.settings.seed, 0) if candidate is not None
    )
    if resolved_seed < 0 or resolved_seed != int(resolved_seed):
        raise ValueError(f"`seed` must be a non-negative integer, got {resolved_seed}.")
    return int(resolved_seed)


def _get_covariate_names(setup: SetupConfig) -> list[list[str]]:
    key_groups = [to_name_list(setup.batch_key), setup.categorical_keys, setup.continuous_keys]
    return [[key.rpartition(":")[2] for key in keys] for keys in key_groups]


class ModelBase(BaseModelClass):
    """A module with its schema, and the conversion of an AnnData or MuData to a posterior."""

    module: TotalVIModule
    schema: Schema
    """The model's genes, proteins and batches."""
    setup: SetupConfig
    """The locations of the counts and covariates."""
    previous_setups: Sequence[SetupConfig]
    """For a query model: the setups of any previous queries, followed by that of the reference."""
    seed: int
    is_trained: bool
    stopped_early: bool
    """Whether the last fit was interrupted by Ctrl-C or a callback."""
    train_indices: Any
    validation_indices: Any
    test_indices: Any
    history_: dict[str, pd.DataFrame] | None
    imputation_quality: pd.DataFrame
    """For each protein, the imputation accuracy on the validation cells with that protein masked.

    ``r`` is the Pearson correlation of log(1 + count), within batches, given the other proteins of
    the most frequent panel that lacks it. ``r_from_rna`` is the same given no protein, and
    ``n_cells`` is the number of cells scored. A query model has its reference's ``r_from_rna`` in
    both correlation columns.
    """
    _cells: CellData | None
    _prototypes: Prototypes | None
    _container: Container | None = None
    _is_first_process: bool = True

    def _initialize(
        self, state: ModelState, adata: Container | None = None, cells: CellData | None = None
    ) -> None:
        """Set every attribute. The base class's class-level stores would outlive the model."""
        self._cells_digest, self._saved_counts_digest = state.cells_digest, state.counts_digest
        self._store_data(state.schema, state.setup, adata, cells)
        super().__init__(None, self._manager.registry)
        self.module, self.seed = state.module, state.seed
        self.previous_setups, self.history_ = state.previous_setups, state.history
        self.is_trained, self.stopped_early = state.is_trained, state.stopped_early
        self.imputation_quality, self._prototypes = state.imputation_quality, state.prototypes
        for name in SPLIT_NAMES:
            setattr(self, name, state.split.get(name))

    @classmethod
    def _create_from_state(
        cls, state: ModelState, adata: Container | None = None, cells: CellData | None = None
    ) -> Self:
        """Return a model without calling `__init__`, whose signature is scvi-tools'."""
        model = cls.__new__(cls)
        model._initialize(state, adata, cells)
        return model

    def _get_state(self) -> ModelState:
        """Return the current state, which shares the module with the model."""
        split = {name: getattr(self, name) for name in SPLIT_NAMES}
        return ModelState(
            module=self.module,
            schema=self.schema,
            setup=self.setup,
            previous_setups=self.previous_setups,
            seed=self.seed,
            is_trained=self.is_trained,
            stopped_early=self.stopped_early,
            history=self.history,
            imputation_quality=self.imputation_quality,
            split={name: indices for name, indices in split.items() if indices is not None},
            cells_digest=self._cells_digest,
            counts_digest=self._counts_digest,
            prototypes=self._get_prototypes(),
        )

    def _get_prototypes(self) -> Prototypes | None:
        """Return the summary of the reference's cells, which is built when it is first needed."""
        can_build = self._cells is not None and self.is_trained and not self.module.is_query
        if self._prototypes is None and can_build:
            self._prototypes = build_prototypes(self.module, self._get_cells())
        return self._prototypes

    def _store_data(
        self, schema: Schema, setup: SetupConfig, adata: Container | None, cells: CellData | None
    ) -> None:
        self._manager = create_manager(schema, setup, cells)
        self.registry_, self.summary_stats = self._manager.registry, self._manager.summary_stats
        self.schema, self.setup, self._container, self._cells = schema, setup, adata, cells
        if cells is not None:
            self._cells_digest = cells.digest

    @property
    def _counts_digest(self) -> str | None:
        return self._saved_counts_digest if self._cells is None else self._cells.counts_digest

    @property
    def adata(self) -> Container | None:
        """The object that the model was created or loaded with. The counts are copied from it.

        Assigning an object has the effect of passing it to :meth:`load`.
        """
        return self._container

    @adata.setter
    def adata(self, adata: Container) -> None:
        if not isinstance(adata, AnnData | MuData):
            raise ValueError(f"`adata` must be an AnnData or a MuData, got {type(adata).__name__}.")
        cells, previous_digest = self._read_cells(adata), self._cells_digest
        self._store_data(self.schema, self._resolve_setup(adata), adata, cells)
        # The split is stored as row indices, which are valid only for the same cells and order.
        if cells.digest != previous_digest:
            self.train_indices = self.validation_indices = self.test_indices = None
        for key, unknown_levels in cells.unknown_levels:
            if unknown_levels:
                logger.warning(
                    "Categories %s of obs[%r] are unknown to the model; their cells cannot be "
                    "queried.",
                    format_names(unknown_levels),
                    key,
                )

    @property
    def attachments(self) -> dict[str, Any]:
        """The user-defined attributes whose names end in ``_``, such as a classifier.

        As in scvi-tools, a query model inherits those of its reference. They are not saved, since
        that would require pickling.
        """
        return {
            name: value
            for name, value in vars(self).items()
            if name.endswith("_") and name not in _INTERNAL_ATTRIBUTES
        }

    def _resolve_setup(self, adata: Container) -> SetupConfig:
        """Return the setup for `adata`: its registered setup if any, or else that of the fit."""
        if self.previous_setups:
            return self._discover_setup(adata)
        if not is_set_up(adata):
            if self.setup.is_compatible(adata):
                return self.setup
            discovered = self._discover_setup(adata)
            return replace(discovered, batch_key=discovered.batch_key or self.setup.batch_key)
        registered = replace(get_setup(adata), zeros_are_counts=self.setup.zeros_are_counts)
        if self.setup.is_compatible(adata):
            model_setup = self.setup
            registered = replace(
                registered,
                batch_key=model_setup.batch_key,
                categorical_keys=model_setup.categorical_keys,
                continuous_keys=model_setup.continuous_keys,
            )
            if adata is not self._container or registered == model_setup:
                return registered
            # `self.adata` was set up again. Assume another model did so, unless the counts moved.
            return model_setup if has_counts(adata, model_setup) else registered
        if _get_covariate_names(registered) != _get_covariate_names(self.setup):
            raise ValueError(
                "The model has the batch, categorical and continuous keys "
                f"{_get_covariate_names(self.setup)}, but `adata` was set up with "
                f"{_get_covariate_names(registered)}. Set it up with the model's keys."
            )
        return registered

    def _discover_setup(self, adata: Container) -> SetupConfig:
        """Discover the covariate keys of `adata`, and its count locations unless it is set up."""
        candidates = [self.setup, *self.previous_setups]
        if not is_set_up(adata):
            return discover_setup(adata, candidates)
        registered = get_setup(adata)
        discovered = discover_setup(adata, [*candidates, replace(registered, batch_key=None)])
        return replace(
            registered,
            batch_key=discovered.batch_key,
            categorical_keys=discovered.categorical_keys,
            continuous_keys=discovered.continuous_keys,
            zeros_are_counts=discovered.zeros_are_counts,
        )

    def _get_cells(self) -> CellData:
        """Return the model's copy of its cells, which must not be modified."""
        if self._cells is None:
            raise ValueError(
                "This model was loaded without data. Pass `adata` to this method or to `load`."
            )
        return self._cells

    def _read_cells(self, adata: Container, fitted_cells: CellData | None = None) -> CellData:
        """Validate and copy the counts and covariates of `adata`; see :func:`read_cells`."""
        return read_cells(adata, self._resolve_setup(adata), self.schema, fitted=fitted_cells)

    def _create_context(self, adata: DataArgument) -> DataContext:
        """Read `adata`, unless it is a context. `model.adata` may have been normalized in place."""
        if isinstance(adata, DataContext):
            return adata
        if adata is None:
            return DataContext(self, self._container, self._get_cells())
        fitted_cells = self._cells if adata is self._container else None
        return DataContext(self, adata, self._read_cells(adata, fitted_cells))

    def _check_is_trained(self) -> None:
        if not self.is_trained:
            raise RuntimeError("The model is not trained. Call `model.train()` first.")

    def _create_posterior(
        self, adata: DataArgument, indices: Any, batch_size: int | None, seed: int | None = None
    ) -> Posterior:
        self._check_is_trained()
        context = self._create_context(adata)
        rows = context.select_rows(indices)
        return Posterior(self.module, context.cells, rows, batch_size, resolve_seed(seed))

    def _get_batch_indices(
        self, transform_batch: Any, argument: str = "transform_batch"
    ) -> list[int | None]:
        """Return the batch indices of `transform_batch`; `None` selects each cell's batch."""
        is_iterable = isinstance(transform_batch, Iterable) and not isinstance(transform_batch, str)
        batches = list(transform_batch) if is_iterable else [transform_batch]
        if not batches:
            raise ValueError(
                f"`{argument}` is empty. Pass a batch name, or None for each cell's observed batch."
            )
        batch_names = [batch for batch in batches if batch is not None]
        codes = get_indices(
            to_name_list(batch_names),
            self.schema.batches,
            error_prefix=f"Unknown batch in `{argument}`",
        )
        return [*codes.tolist(), *[None] * (len(batches) - len(batch_names))]


def read_context(model: ModelBase, adata: DataArgument) -> DataContext:
    """Read `adata` once for several queries.

    `None` selects the model's copy of the cells that are still in `model.adata`.
    """
    context = model._create_context(adata)
    if adata is not None:
        return context
    return replace(context, cells=select_remaining_cells(context.container, context.cells))
