"""Running a training plan under Lightning."""

import inspect
import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from totalvi._utils.warning_filters import suppress_warnings
from totalvi.module import TotalVIModule
from totalvi.train._checkpoint import ResumeCheckpoint
from totalvi.train._cuda import disable_cuda_initialization
from totalvi.train._data_module import CellDataModule
from totalvi.train._plan import TrainingPlan
from totalvi.train._progress import ProgressCallback
from totalvi.train._threads import SpinThrottle, limit_threads

logger = logging.getLogger(__name__)


class DeviceSelection(NamedTuple):
    """The devices of one node. On the CPU, each is a process."""

    device_type: str
    indices: list[int]

    def get_device(self, local_rank: int) -> torch.device:
        """Return the device of one of the node's processes."""
        is_cpu = self.device_type == "cpu"
        return (
            torch.device("cpu")
            if is_cpu
            else torch.device(self.device_type, self.indices[local_rank])
        )


def _resolve_strategy(strategy: Any, module: TotalVIModule) -> Any:
    """Return the strategy, DDP by default, flagging unused parameters such as those of a query."""
    if strategy == "auto" and hasattr(sys, "ps1"):  # A notebook; CUDA is not fork-safe.
        strategy = "ddp_spawn" if torch.cuda.is_initialized() else "ddp_notebook"
    elif strategy == "auto":
        strategy = "ddp"
    has_unused_parameters = module.is_query or module.config.use_observed_lib_size
    is_plain_ddp = strategy in ("ddp", "ddp_spawn", "ddp_fork", "ddp_notebook")
    return (
        f"{strategy}_find_unused_parameters_true"
        if is_plain_ddp and has_unused_parameters
        else strategy
    )


@contextmanager
def _isolate_lightning() -> Iterator[None]:
    """Suppress Lightning's startup messages, and restore the SIGINT handler that it replaces."""
    sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        with suppress_warnings(
            ".*(LeafSpec|GPU available but not used|in eval mode at the start)",
            logger="lightning.pytorch.utilities.rank_zero",
        ):
            yield
    finally:
        if sigint_handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, sigint_handler)


@contextmanager
def _flush_subnormals() -> Iterator[None]:
    """Round subnormal numbers to zero in this thread. The CPU is many times slower on them."""
    was_flushing = bool(torch.tensor(1e-30) * 1e-10 == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


TRAINER_ARGUMENTS = frozenset(inspect.signature(Trainer).parameters) - {
    # `run_training` sets these, or they would end the fit before its schedule does.
    *("accelerator", "devices", "max_epochs", "limit_val_batches", "num_sanity_val_steps"),
    *("accumulate_grad_batches", "limit_train_batches", "max_steps", "min_epochs", "min_steps"),
    "use_distributed_sampler",
}


def run_training(
    plan: TrainingPlan,
    data: CellDataModule,
    *,
    hardware: DeviceSelection,
    checkpoint: Path | None,
    enable_progress_bar: bool,
    trainer_kwargs: dict[str, Any],
) -> Trainer:
    """Train, resuming from `checkpoint` if it exists. On Ctrl-C, keep the weights and return."""
    options: dict[str, Any] = {"logger": False, "enable_model_summary": False} | trainer_kwargs
    callbacks = list(options.pop("callbacks"))
    if checkpoint is not None:
        callbacks.append(ResumeCheckpoint(checkpoint))
    if enable_progress_bar:
        callbacks.append(ProgressCallback(plan.schedule.n_steps))
    options.setdefault(
        "enable_checkpointing", any(isinstance(callback, Checkpoint) for callback in callbacks)
    )
    resume_path = checkpoint if checkpoint is not None and checkpoint.exists() else None
    if resume_path is not None:
        logger.info("Resuming from %s.", resume_path)

    n_processes = len(hardware.indices) * options.get("num_nodes", 1)
    if n_processes > 1:
        min_batch_size = len(data.split.train) // data.steps_per_epoch
        if min_batch_size < 2 * n_processes:
            raise ValueError(
                f"Minibatches of {min_batch_size} cells are too small for {n_processes} processes, "
                "which need 2 cells each. Decrease `devices` or increase `batch_size`."
            )
        options.setdefault("sync_batchnorm", hardware.device_type == "cuda")
    if n_processes > 1 or options.get("strategy", "auto") != "auto":
        options["strategy"] = _resolve_strategy(options.get("strategy", "auto"), plan.module)
    else:  # Otherwise Lightning rejects a SLURM job that has several tasks.
        options.setdefault("plugins", [LightningEnvironment()])
    is_cpu = hardware.device_type == "cpu"
    # With several GPUs, this process must not initialize them all, nor any before it forks.
    rng_devices = [] if is_cpu or n_processes > 1 else hardware.indices
    with (
        _isolate_lightning(),
        disable_cuda_initialization() if is_cpu else nullcontext(),
        limit_threads(),
        closing(SpinThrottle()) as throttle,
        _flush_subnormals(),
        torch.random.fork_rng(rng_devices, device_type=hardware.device_type),
    ):
        if is_cpu and "strategy" not in options and torch.get_num_threads() > 1:
            callbacks.append(throttle)
        trainer = Trainer(
            accelerator=hardware.device_type,
            devices=len(hardware.indices) if is_cpu else hardware.indices,
            use_distributed_sampler=False,
            max_epochs=plan.schedule.n_epochs,
            limit_val_batches=None if len(data.split.validation) else 0,
            num_sanity_val_steps=0,
            enable_progress_bar=False,
            callbacks=callbacks,
            **options,
        )
        try:
            trainer.fit(plan.train(), datamodule=data, ckpt_path=resume_path, weights_only=True)
        except SystemExit as error:  # Lightning raises it on Ctrl-C.
            if not isinstance(error.__context__, KeyboardInterrupt):
                raise
            if n_processes > 1 and not plan.n_steps_taken:  # The weights were in other processes.
                raise KeyboardInterrupt from None
    return trainer
