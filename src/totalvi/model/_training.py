"""`TOTALVI.train`."""

import copy
import hashlib
import inspect
import logging
import os
import warnings
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch

from totalvi._utils.exceptions import TrainingStoppedWarning
from totalvi._utils.names import check_choice
from totalvi.data import CellData
from totalvi.data.dataset import clip_outlier_counts
from totalvi.data.matrix import iterate_chunks
from totalvi.model._base import ModelBase, resolve_seed
from totalvi.model._classifier_fit import calibrate_classifier
from totalvi.model._state import create_history_table
from totalvi.model.background import calibrate_background
from totalvi.model.persistence._stored_records import serialize_for_fingerprints
from totalvi.model.queries._imputation_quality import estimate_imputation_quality
from totalvi.model.scvi_interface._arguments import accept_scvi_arguments
from totalvi.model.scvi_interface._callbacks import adapt_scvi_callbacks
from totalvi.module import FAST_RECIPE, average_rna_batch_effects, compute_class_weights
from totalvi.train import (
    TRAINER_ARGUMENTS,
    CellDataModule,
    DataSplit,
    ProteinMasking,
    TrainingPlan,
    create_explicit_split,
    create_random_split,
    create_schedule,
    get_default_train_size,
    read_epoch_count,
    run_training,
)
from totalvi.train._devices import select_devices, select_product_dtype

logger = logging.getLogger(__name__)


def _extend_history(
    previous_history: dict[str, pd.DataFrame], new_history: dict[str, list[tuple[int, float]]]
) -> dict[str, pd.DataFrame]:
    history = dict(previous_history)
    epoch_offset = max((table.index[-1] + 1 for table in history.values()), default=0)
    for name, values in new_history.items():
        table = create_history_table(
            name, [(epoch_offset + epoch, value) for epoch, value in values]
        )
        history[name] = pd.concat([history[name], table]) if name in history else table
    return history


class _FitStartState(NamedTuple):
    """The state of the model when its latest fit began."""

    weights_digest: str
    history: dict[str, pd.DataFrame]


class TrainingMixin(ModelBase):
    """`train`."""

    _fit_start: _FitStartState | None = None

    @accept_scvi_arguments
    def train(
        self,
        max_epochs: int | None = None,
        lr: float | None = None,
        *,
        accelerator: str = "auto",
        devices: int | list[int] | str = "auto",
        train_size: float | None = None,
        validation_size: float | None = None,
        shuffle_set_split: bool = True,
        external_indexing: Sequence[Any] | None = None,
        batch_size: int | None = None,
        early_stopping: bool | None = None,
        reduce_lr_on_plateau: bool | None = None,
        check_val_every_n_epoch: int | None = None,
        n_steps_kl_warmup: int | None = None,
        n_epochs_kl_warmup: int | None = None,
        adversarial_classifier: bool | None = None,
        adversarial_weight: float | None = None,
        bf16: bool | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        enable_progress_bar: bool = True,
        **trainer_kwargs: Any,
    ) -> None:
        """Fit the model. Ctrl-C stops the fit and leaves a usable model.

        Arguments left at `None` are derived from the size of the data, or from the paper's Appendix
        C if the model was created with ``recipe="paper"``. Calling `train` again continues from
        the current weights, with a new schedule.

        Parameters
        ----------
        max_epochs
            The number of passes over the training cells. The schedule is scaled to this length.
        lr
            The peak learning rate.
        accelerator, devices
            The hardware to train on, as in Lightning. With several devices, or `num_nodes`, DDP
            splits each minibatch among them.
        train_size, validation_size
            Fractions of the cells. Cells in neither set are in `test_indices`.
        shuffle_set_split
            Assign cells to the sets at random, rather than in the order of the cells.
        external_indexing
            The training, validation and test cells, instead of the fractions.
        batch_size
            The maximum number of cells in a minibatch.
        early_stopping, reduce_lr_on_plateau
            Stop after 45 epochs, or multiply the learning rate by 0.6 after 30 epochs, without an
            improvement in the validation loss.
        check_val_every_n_epoch
            The interval between validations, in epochs. The last epoch is always validated.
        n_steps_kl_warmup, n_epochs_kl_warmup
            The length of the KL warm-up, at most 90% of the fit.
        adversarial_classifier
            Add the domain-adaptation term, which penalizes a z that predicts the batch. By
            default, if the batches' panels differ or `adversarial_weight` is given. It is always
            off with one batch, and for a query.
        adversarial_weight
            Fix that term's weight at this value. By default it decays from one to zero during the
            KL warm-up.
        bf16
            Compute the products over all genes in bfloat16. By default, if the device supports it.
        checkpoint
            The file that stores the training state. If it exists, the fit resumes from it.
        seed
            Seeds the split, the order of the cells and the noise. By default the model's.
        enable_progress_bar
            Show the progress and the remaining time.
        **trainer_kwargs
            Passed to :class:`lightning.pytorch.Trainer`, such as `callbacks` or `logger`.

        Examples
        --------
        >>> shorter = tv.TOTALVI(mdata)
        >>> shorter.train(max_epochs=3, checkpoint="fit.ckpt", enable_progress_bar=False)
        """
        valid_names = sorted(TRAINER_ARGUMENTS | set(inspect.signature(self.train).parameters))
        for name in trainer_kwargs:
            check_choice(name, valid_names, description="argument of `train`")
        cells = self._get_cells()
        seed = self.seed if seed is None else resolve_seed(seed)
        is_query = self.module.is_query
        defaults = (FAST_RECIPE if is_query else self.module.config.get_recipe()).schedule
        if is_query:
            cells = self._select_query_cells(cells)
            if not len(cells):
                logger.info("No cell has a new batch or category, so there is nothing to train.")
                return
        hardware = select_devices(accelerator, devices)
        if external_indexing is not None:
            split = create_explicit_split(self._container, cells, external_indexing)
        else:
            if train_size is None:
                default_size = get_default_train_size(len(cells), defaults)
                train_size = default_size if validation_size is None else 1 - validation_size
            split = create_random_split(
                cells,
                train_size=train_size,
                validation_size=validation_size,
                shuffle=shuffle_set_split,
                seed=seed,
            )
        for name, is_enabled in (
            ("early_stopping", early_stopping),
            ("reduce_lr_on_plateau", reduce_lr_on_plateau),
        ):
            if is_enabled and not len(split.validation):
                raise ValueError(
                    f"`{name}={is_enabled}` requires validation cells, got 0. Lower `train_size`."
                )
        checkpoint_path = None if checkpoint is None else Path(checkpoint).expanduser()
        # Resuming this model's interrupted fit reuses the start state of that fit.
        if not (
            self.stopped_early and self._fit_start and checkpoint_path and checkpoint_path.exists()
        ):
            self._fit_start = _FitStartState(
                self._compute_weights_digest() if checkpoint_path else "", dict(self.history or {})
            )
        digests = self._compute_fingerprints(cells, split) if checkpoint_path else [""]
        fingerprints = [digest + self._fit_start.weights_digest for digest in digests]
        if (
            checkpoint_path is not None and max_epochs is None
        ):  # The default of format 3 was longer.
            max_epochs = read_epoch_count(checkpoint_path, fingerprints[-1])
        schedule = create_schedule(
            len(cells),
            len(split.train),
            defaults=defaults,
            query=is_query,
            adversarial_weight=self._resolve_adversarial_weight(
                adversarial_classifier, adversarial_weight
            ),
            max_epochs=max_epochs,
            lr=lr,
            batch_size=batch_size,
            early_stopping=early_stopping,
            reduce_lr_on_plateau=reduce_lr_on_plateau,
            check_val_every_n_epoch=check_val_every_n_epoch,
            n_steps_kl_warmup=n_steps_kl_warmup,
            n_epochs_kl_warmup=n_epochs_kl_warmup,
        )
        masking = (
            ProteinMasking.from_cells(cells, split.train)
            if self.module.config.masks_proteins
            else None
        )
        callbacks = trainer_kwargs.get("callbacks") or []
        callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
        trainer_kwargs["callbacks"] = adapt_scvi_callbacks(
            callbacks, self, self._calibrate_background
        )
        label_index, class_weights = torch.from_numpy(cells.arrays.label_index[split.train]), None
        if (label_index >= 0).any():
            class_weights = compute_class_weights(label_index, len(self.schema.labels))
        plan = TrainingPlan(
            self.module,
            schedule,
            masking=masking,
            seed=seed,
            fingerprints=fingerprints,
            class_weights=class_weights,
        )
        data_module = CellDataModule(
            clip_outlier_counts(cells, report=True),
            split,
            steps_per_epoch=schedule.steps_per_epoch,
            seed=seed,
        )

        previous_weights = copy.deepcopy(self.module.state_dict())
        previous_calibration = self.module.protein_decoder.calibration
        self.module.product_dtype = select_product_dtype(hardware.device_type, bf16)
        try:
            trainer = run_training(
                plan,
                data_module,
                hardware=hardware,
                checkpoint=checkpoint_path,
                enable_progress_bar=enable_progress_bar,
                trainer_kwargs=trainer_kwargs,
            )
        except BaseException:
            self.module.load_state_dict(previous_weights)
            self.module.protein_decoder.calibration = previous_calibration
            self.module.to(self.module.log_dispersion.device)
            raise
        finally:
            self.module.product_dtype = None
            self.module.eval().zero_grad()

        self.module.to(hardware.get_device(trainer.local_rank))
        self._is_first_process = trainer.is_global_zero
        self.is_trained = self.is_trained or plan.n_steps_taken > 0
        self.train_indices, self.validation_indices, self.test_indices = map(
            cells.get_container_indices, split
        )
        self.history_ = _extend_history(self._fit_start.history, plan.history)
        self.stopped_early = not plan.is_finished
        self._calibrate_background()
        if self.module.classifier is not None and not self.module.is_query:
            calibrate_classifier(self.module, cells, split.validation)
        if not is_query:
            self.imputation_quality = estimate_imputation_quality(
                self.module, cells, split.validation
            )
        if self.stopped_early:
            warnings.warn(
                f"The fit was stopped after {plan.n_steps_taken} of {schedule.n_steps} steps. "
                "The model has the weights of the last step and has not converged.",
                TrainingStoppedWarning,
                stacklevel=3,
            )

    def _calibrate_background(self) -> None:
        """Fit the background model to the current weights."""
        cells = self._get_cells()
        if not self.module.is_query:
            self._prototypes = None
        has_rna = np.isin(range(len(self.schema.batches)), cells.arrays.batch_index[cells.has_rna])
        if self.schema.has_missing_rna and has_rna.any() and not self.module.is_query:
            average_rna_batch_effects(self.module, torch.from_numpy(has_rna))
        cells = self._select_query_cells(cells) if self.module.is_query else cells
        calibrate_background(self.module, self._container, self.setup, cells)

    def _select_query_cells(self, cells: CellData) -> CellData:
        """Return the cells of the latest query. The weights for all other cells are frozen."""
        codes = cells.arrays.batch_index, cells.arrays.categorical_codes
        encoder_indices = self.module.get_encoder_indices(*map(torch.from_numpy, codes))
        return cells.subset(np.flatnonzero(encoder_indices == len(self.module.query_encoders)))

    def _resolve_adversarial_weight(
        self, is_enabled: bool | None, weight: float | None
    ) -> float | Literal["auto"]:
        if weight is not None and not 0 <= weight < np.inf:
            raise ValueError(f"`adversarial_weight` must be finite and non-negative, got {weight}.")
        panels = self.module.panels
        if len(panels) == 1 or self.module.is_query:
            if is_enabled or weight:
                logger.warning(
                    "`adversarial_classifier` is disabled: it requires a joint fit of several "
                    "batches."
                )
            return 0
        if is_enabled is None:
            is_enabled = weight is not None or bool((panels != panels[0]).any())
        if not is_enabled:
            return 0
        return "auto" if weight is None else float(weight)

    def _compute_fingerprints(self, cells: CellData, split: DataSplit) -> list[str]:
        """Hash the data and the configuration, so that a checkpoint resumes only its own fit."""
        setup = self.setup
        background = setup.isotype_controls, setup.ambient, setup.background_prior
        configuration = self.schema, self.module.config, self.seed, background
        digests = [hashlib.sha256(text) for text in serialize_for_fingerprints(configuration)]
        arrays = cells.arrays
        dense_arrays = arrays.protein, arrays.measured, arrays.level_codes, arrays.continuous
        labels = [arrays.label_index] * bool(self.schema.labels)
        rna_chunks = (
            (chunk.data, chunk.indices.astype(np.int32), chunk.indptr.astype(np.int32))
            for _, chunk in iterate_chunks(arrays.rna)
        )
        for array in chain(
            dense_arrays, [split.train, split.validation, *labels], chain.from_iterable(rna_chunks)
        ):
            for digest in digests:
                digest.update(np.ascontiguousarray(array).data)
        return [digest.hexdigest() for digest in digests]

    def _compute_weights_digest(self) -> str:
        """Hash trained weights. Untrained weights are determined by the seed, up to rounding."""
        digest = hashlib.sha256()
        for weights in self.module.parameters() if self.is_trained or self.module.is_query else ():
            digest.update(weights.detach().cpu().numpy().tobytes())
        return digest.hexdigest()
