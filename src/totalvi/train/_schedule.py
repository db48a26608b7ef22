"""The training schedule: the number of steps, the learning rate and the KL weight."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from totalvi._utils.record_format import RecordFormat
from totalvi.module import ScheduleDefaults

logger = logging.getLogger(__name__)

_RAMP_FRACTION, _DECAY_FRACTION, _WARMUP_FRACTION = 0.03, 0.5, 0.8
_MAX_WARMUP_FRACTION = 0.9
_PLATEAU_EPOCHS, _PLATEAU_FACTOR, _STOPPING_EPOCHS = 30, 0.6, 45
_VALIDATION_COUNT = 15
_STEPS_PER_SQRT_CELL_COUNT, _QUERY_STEPS_PER_SQRT_CELL_COUNT = 5.5, 3.5
# Small data needs relatively more steps, to learn batch effects that differ between cell types.
_MIN_STEPS, _MAX_STEPS_PER_SQRT_CELL_COUNT, _MIN_QUERY_STEPS = 350, 13, 160
# Batches with different panels take longer to align, on which their imputation depends.
_ADVERSARIAL_STEP_FACTOR = 1.7
_WARMUP_POWER = 2


@dataclass(frozen=True)
class Schedule:
    """The training schedule of a fit, in steps."""

    n_train: int
    n_epochs: int
    steps_per_epoch: int
    warmup_steps: int
    learning_rate: float
    annealed: bool
    """Whether the learning rate ramps up and decays to zero. Otherwise it is constant (paper)."""
    reduce_on_plateau: bool
    early_stopping: bool
    epochs_per_validation: int
    adversarial_weight: float | Literal["auto"]
    """A constant, or "auto" for one minus the KL weight. Zero disables the adversary."""

    @property
    def n_steps(self) -> int:
        """The number of steps, unless the fit stops early."""
        return self.n_epochs * self.steps_per_epoch

    def get_kl_weight(self, step: int) -> float:
        """Return the weight of the KL terms at the zero-based `step`."""
        progress = min(1.0, (step + 1) / max(1, self.warmup_steps))
        # A low initial weight lets rare cell types separate in the latent space.
        return progress**_WARMUP_POWER if self.annealed else progress

    def get_adversary_weight(self, step: int) -> float:
        """Return the weight of the domain-adaptation term at `step`."""
        weight = self.adversarial_weight
        return 1 - self.get_kl_weight(step) if isinstance(weight, str) else weight

    def get_lr_multiplier(self, step: int) -> float:
        """Return the fraction of the peak learning rate to use at `step`."""
        if not self.annealed:
            return 1.0
        progress = (step + 0.5) / self.n_steps
        return min(progress / _RAMP_FRACTION, 1.0, (1 - progress) / _DECAY_FRACTION)

    def update_plateau_state(self, validations: Sequence[tuple[int, float]]) -> tuple[float, bool]:
        """Return the learning-rate factor and whether to stop, from (epoch, loss) `validations`.

        A fit never stops during the warm-up, so that it ends with the unweighted ELBO.
        """
        factor, best_loss, best_epoch, plateau_start_epoch, should_stop = 1.0, math.inf, 0, 0, False
        for epoch, loss in validations:
            if loss < best_loss:
                best_loss, best_epoch, plateau_start_epoch = loss, epoch, epoch
            elif self.reduce_on_plateau and epoch - plateau_start_epoch >= _PLATEAU_EPOCHS:
                factor, plateau_start_epoch = factor * _PLATEAU_FACTOR, epoch
            is_warmup_complete = epoch * self.steps_per_epoch >= self.warmup_steps
            should_stop = (
                self.early_stopping
                and is_warmup_complete
                and epoch - best_epoch >= _STOPPING_EPOCHS
            )
        return factor, should_stop


def get_default_train_size(n_cells: int, defaults: ScheduleDefaults) -> float:
    """Return the fraction of cells to train on."""
    return max(defaults.train_size, 1 - defaults.max_validation_count / n_cells)


def get_default_step_count(
    n_cells: int, *, query: bool = False, has_adversary: bool = False
) -> float:
    """Return the default number of steps, which grows with the square root of `n_cells`."""
    if query:
        return max(_MIN_QUERY_STEPS, _QUERY_STEPS_PER_SQRT_CELL_COUNT * math.sqrt(n_cells))
    step_count = max(_MIN_STEPS, _STEPS_PER_SQRT_CELL_COUNT * math.sqrt(n_cells))
    step_count *= _ADVERSARIAL_STEP_FACTOR if has_adversary else 1
    return min(step_count, _MAX_STEPS_PER_SQRT_CELL_COUNT * math.sqrt(n_cells))


SCHEDULE_FORMAT = RecordFormat(
    Schedule,
    "Schedule",
    (
        "n_train",
        "n_epochs",
        "steps_per_epoch",
        "warmup_steps",
        "learning_rate",
        "annealed",
        "reduce_on_plateau",
        "early_stopping",
        "epochs_per_validation",
        "adversarial_weight",
    ),
)
"""The keys of a schedule in a checkpoint."""


def create_schedule(
    n_cells: int,
    n_train: int,
    *,
    defaults: ScheduleDefaults,
    query: bool = False,
    adversarial_weight: float | Literal["auto"] = 0,
    max_epochs: int | None,
    lr: float | None,
    batch_size: int | None,
    early_stopping: bool | None,
    reduce_lr_on_plateau: bool | None,
    check_val_every_n_epoch: int | None,
    n_steps_kl_warmup: int | None,
    n_epochs_kl_warmup: int | None,
) -> Schedule:
    """Fill in the arguments of `train` that are `None`, from `defaults` and the number of cells."""
    positive_arguments = {"max_epochs": max_epochs, "lr": lr, "batch_size": batch_size}
    for name, value in {
        **positive_arguments,
        "check_val_every_n_epoch": check_val_every_n_epoch,
    }.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"`{name}` must be positive and finite, got {value}.")

    # Small data overfits less in small minibatches, which are also cheaper.
    default_batch_size = defaults.batch_size or min(256, max(64, n_train // 12))
    steps_per_epoch = math.ceil(n_train / (batch_size or default_batch_size))
    steps_per_epoch = min(steps_per_epoch, max(1, n_train // defaults.min_batch_size))
    n_epochs = int(
        max_epochs
        or defaults.epoch_count
        or math.ceil(
            get_default_step_count(n_train, query=query, has_adversary=bool(adversarial_weight))
            / steps_per_epoch
        )
    )
    n_steps = n_epochs * steps_per_epoch

    requested_warmup_steps = (
        n_steps_kl_warmup if n_epochs_kl_warmup is None else n_epochs_kl_warmup * steps_per_epoch
    )
    default_warmup_steps = _WARMUP_FRACTION * n_steps
    if defaults.warmup_steps_per_cell is not None:
        default_warmup_steps = defaults.warmup_steps_per_cell * n_cells
    max_warmup_steps = int(_MAX_WARMUP_FRACTION * n_steps)
    if requested_warmup_steps is not None and requested_warmup_steps > max_warmup_steps:
        logger.warning(
            "Reduced the KL warm-up from %d to %d steps, so that it ends before training does.",
            requested_warmup_steps,
            max_warmup_steps,
        )

    early_stopping = defaults.monitors_plateau if early_stopping is None else early_stopping
    reduce_on_plateau = (
        defaults.monitors_plateau if reduce_lr_on_plateau is None else reduce_lr_on_plateau
    )
    monitors_validation = early_stopping or reduce_on_plateau
    return Schedule(
        n_train=n_train,
        n_epochs=n_epochs,
        steps_per_epoch=steps_per_epoch,
        warmup_steps=min(
            int(default_warmup_steps if requested_warmup_steps is None else requested_warmup_steps),
            max_warmup_steps,
        ),
        learning_rate=float(lr or defaults.learning_rate),
        annealed=defaults.is_annealed,
        reduce_on_plateau=reduce_on_plateau,
        early_stopping=early_stopping,
        adversarial_weight=adversarial_weight,
        epochs_per_validation=int(
            check_val_every_n_epoch
            or (1 if monitors_validation else max(1, n_epochs // _VALIDATION_COUNT))
        ),
    )
