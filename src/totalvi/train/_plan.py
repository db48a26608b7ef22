"""The Lightning training plan."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from totalvi.module import (
    ELBO_TERM_DESCRIPTIONS,
    ElboTerms,
    Minibatch,
    TotalVIModule,
    get_trainable_masks,
    migrate_format3_weights,
)
from totalvi.train._adversary import Adversary
from totalvi.train._masking import ProteinMasking
from totalvi.train._objective import (
    Objective,
    ObjectiveWeights,
    compute_objective,
)
from totalvi.train._optimizer import make_optimizer, make_query_optimizer
from totalvi.train._schedule import SCHEDULE_FORMAT, Schedule

_FINGERPRINT_KEY = "data or starting model"
_FINITE_CHECK_INTERVAL = 100


class TrainingPlan(LightningModule):
    """Minimize the negative ELBO on a :class:`Schedule`.

    All varying state is a function of the step, the epoch or :attr:`history`, so a fit resumed from
    a checkpoint has exactly the result of an uninterrupted fit.
    """

    class_weights: Tensor | None

    def __init__(
        self,
        module: TotalVIModule,
        schedule: Schedule,
        *,
        masking: ProteinMasking | None,
        seed: int,
        fingerprints: Sequence[str],
        class_weights: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.module, self.schedule, self.seed = module, schedule, seed
        self.masking = masking
        self.register_buffer("class_weights", class_weights, persistent=False)
        self.adversary = None
        if schedule.adversarial_weight:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seed)
                self.adversary = Adversary(module.config, module.dimensions.n_batches)
        self._masks: dict[Tensor, Tensor] = {}
        self.fingerprints = fingerprints
        """Equivalent digests of the data and the initial model. The first one is saved."""
        self.identity = {_FINGERPRINT_KEY: fingerprints[0], "seed": seed}
        self.identity |= SCHEDULE_FORMAT.encode(schedule)
        self.history: dict[str, list[tuple[int, float]]] = defaultdict(list)
        """For each metric, its (epoch, value) pairs."""
        self.is_finished, self.n_steps_taken = False, 0
        self._plateau_factor = 1.0
        # Running sums, since retaining a small tensor from every step would fragment the heap.
        self._sums: dict[str, Tensor] = {}
        self._n_summed: Counter[str] = Counter()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return the optimizer."""
        learning_rate = self.schedule.learning_rate
        if self.module.is_query:
            self._masks = get_trainable_masks(self.module)
            return make_query_optimizer(self.module, list(self._masks), learning_rate=learning_rate)
        optimizer = make_optimizer(
            self.module, learning_rate=learning_rate, n_cells=self.schedule.n_train
        )
        if self.adversary is not None:
            optimizer.add_param_group(
                {"params": [*self.adversary.parameters()], "peak_lr": learning_rate}
            )
        return optimizer

    def on_before_optimizer_step(self, _optimizer: torch.optim.Optimizer) -> None:
        """Zero the gradients of the reference's entries in the parameters shared with a query."""
        for weights, mask in self._masks.items():
            assert weights.grad is not None
            weights.grad.mul_(mask)

    def on_fit_start(self) -> None:
        """Move the protein-masking tensors to `self.device`; they are not registered buffers."""
        self.masking = self.masking and self.masking.to(self.device)

    def on_train_epoch_start(self) -> None:
        """Seed the generators, and set the validation interval so the last epoch is validated."""
        seed_sequence = [
            self.seed,
            self.current_epoch,
            *([3, self.global_rank] if self.global_rank else []),
        ]
        seed = int(np.random.default_rng(seed_sequence).integers(2**63))
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would also seed every GPU.
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)
        is_last_epoch = self.current_epoch + 1 == self.schedule.n_epochs
        self.trainer.check_val_every_n_epoch = (
            1 if is_last_epoch else self.schedule.epochs_per_validation
        )

    def get_schedule_values(self) -> tuple[float, float, float]:
        """Return the current learning-rate multiplier, KL weight and adversarial weight."""
        schedule, step = self.schedule, self.global_step
        lr_multiplier = schedule.get_lr_multiplier(step) * self._plateau_factor
        return lr_multiplier, schedule.get_kl_weight(step), schedule.get_adversary_weight(step)

    def compute_training_loss(
        self, cells: Minibatch, kl_weight: float | Tensor, adversary_weight: float | Tensor
    ) -> Objective:
        """Return the objective of a minibatch."""
        weights = ObjectiveWeights(kl_weight, adversary_weight, self.class_weights)
        return compute_objective(
            self.module, cells, weights, masking=self.masking, adversary=self.adversary
        )

    def training_step(self, cells: Minibatch, _index: int) -> Tensor:
        """Return the loss of one minibatch."""
        lr_multiplier, kl_weight, adversary_weight = self.get_schedule_values()
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["peak_lr"] * lr_multiplier
        output = self.compute_training_loss(cells, kl_weight, adversary_weight)
        self.accumulate_terms("train", output.elbo_means)
        return output.loss

    def on_train_batch_end(self, *_: object) -> None:
        """Update `n_steps_taken`."""
        self.n_steps_taken = self.global_step

    def validation_step(self, cells: Minibatch, _index: int) -> None:
        """Accumulate the unweighted ELBO terms of a validation minibatch."""
        self.accumulate_terms("validation", self.module(cells).extra_metrics["term_means"])

    def accumulate_terms(self, stage: str, term_means: Tensor) -> None:
        """Add a minibatch's terms to the epoch's sums, and check that they are finite."""
        self._sums[stage] = term_means + self._sums.get(stage, 0)
        self._n_summed[stage] += 1
        # Reading a value synchronizes the host with a GPU, and the processes with each other so
        # that all of them stop together. In those cases, check only periodically.
        is_single_cpu = term_means.is_cpu and self.trainer.world_size == 1
        if is_single_cpu or self._n_summed[stage] % _FINITE_CHECK_INTERVAL == 0:
            self._reduce_and_check_terms(term_means)

    def _reduce_and_check_terms(self, means: Tensor) -> list[float]:
        """Return the loss terms averaged over the processes. Raise if their sum is not finite."""
        terms: list[float] = self.trainer.strategy.reduce(means.clone()).tolist()
        if not math.isfinite(sum(terms)):
            pairs = zip(ElboTerms._fields, terms, strict=True)
            nonfinite_terms = [
                ELBO_TERM_DESCRIPTIONS[name] for name, term in pairs if not math.isfinite(term)
            ]
            raise FloatingPointError(self._format_nonfinite_error(nonfinite_terms))
        return terms

    def _find_nonfinite_parameters(self) -> list[str]:
        parameters = dict(self.module.named_parameters())
        sums = torch.stack([weights.detach().sum() for weights in parameters.values()]).tolist()
        pairs = zip(parameters, sums, strict=True)
        return [name for name, total in pairs if not math.isfinite(total)]

    def _format_nonfinite_error(self, locations: list[str]) -> str:
        nonfinite_names = self._find_nonfinite_parameters()
        cause = (
            f"parameter `{nonfinite_names[0]}` is not finite"
            if nonfinite_names
            else "the outputs overflowed"
        )
        return (
            f"The loss is not finite at step {self.global_step + 1}, in "
            f"{' and '.join(locations) or 'its sum'}: {cause}. Train with a learning rate below "
            f"lr={self.schedule.learning_rate:g}. The model is unchanged."
        )

    def _record_metrics(self, stage: str) -> None:
        means = self._sums.pop(stage) / self._n_summed.pop(stage)
        terms = ElboTerms(*self._reduce_and_check_terms(means))  # type: ignore[arg-type]
        reconstruction_loss = terms.rna_error + terms.protein_error
        metrics = {
            "elbo": sum(terms),
            "reconstruction_loss": reconstruction_loss,
            "kl_local": sum(terms) - reconstruction_loss,
        }
        for name, value in (metrics | terms._asdict()).items():
            self.history[f"{name}_{stage}"].append((self.current_epoch, float(value)))
        logged_metrics = {f"{name}_{stage}": float(value) for name, value in metrics.items()}
        self.history[f"{stage}_loss"].append((self.current_epoch, logged_metrics[f"elbo_{stage}"]))
        self.log_dict(
            logged_metrics | {f"{stage}_loss": logged_metrics[f"elbo_{stage}"]}, sync_dist=True
        )

    def on_validation_epoch_end(self) -> None:
        """Record the validation metrics, and update the plateau factor and the stop flag."""
        self._record_metrics("validation")
        self._plateau_factor, self.is_finished = self.schedule.update_plateau_state(
            self.history["elbo_validation"]
        )
        self.trainer.should_stop |= self.is_finished

    def on_train_epoch_end(self) -> None:
        """Record the training metrics and the schedule values of the epoch."""
        self._record_metrics("train")
        if self._find_nonfinite_parameters():  # The last update has no subsequent loss check.
            raise FloatingPointError(self._format_nonfinite_error(["the last update"]))
        epoch, step = self.current_epoch, self.global_step - 1
        learning_rate = (
            self.schedule.learning_rate
            * self.schedule.get_lr_multiplier(step)
            * self._plateau_factor
        )
        self.history["kl_weight"].append((epoch, self.schedule.get_kl_weight(step)))
        if self.adversary is not None:
            self.history["adversarial_weight"].append(
                (epoch, self.schedule.get_adversary_weight(step))
            )
        self.history["learning_rate"].append((epoch, learning_rate))
        self.is_finished |= self.global_step >= self.schedule.n_steps

    def get_extra_state(self) -> dict[str, Any]:
        """Return the state saved with the weights, for checkpoints and spawned processes."""
        return {
            "history": dict(self.history),
            "finished": self.is_finished,
            "steps": self.n_steps_taken,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Restore the `state` from :meth:`get_extra_state`."""
        self.history.update(state["history"])
        self.is_finished, self.n_steps_taken = state["finished"], state["steps"]
        self._plateau_factor, _ = self.schedule.update_plateau_state(
            self.history.get("elbo_validation", [])
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add `identity` to `checkpoint`."""
        checkpoint["totalvi"] = self.identity

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Raise `ValueError` if `checkpoint` does not match `identity`, then migrate it."""
        saved_identity = checkpoint.get("totalvi", {})
        if saved_identity.get(_FINGERPRINT_KEY) in self.fingerprints:
            saved_identity[_FINGERPRINT_KEY] = self.fingerprints[0]
        if mismatched_keys := [
            name for name, value in self.identity.items() if saved_identity.get(name) != value
        ]:
            raise ValueError(
                f"`checkpoint` is from another fit: it differs in {', '.join(mismatched_keys)}. "
                "Resume with the same data and arguments, or set `checkpoint` to a new path."
            )
        migrate_format3_weights(checkpoint["state_dict"])
        self.trainer.should_stop = checkpoint["state_dict"]["_extra_state"]["finished"]
