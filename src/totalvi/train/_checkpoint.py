"""Checkpoints from which a fit resumes."""

import time
import zipfile
import zlib
from contextlib import nullcontext
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from totalvi._utils.files import write_atomically

# The maximum fraction of the run time spent on checkpoints. Some short epochs are skipped.
_MAX_TIME_FRACTION = 0.05
# A corrupt zip header can declare any offset, name encoding, compression method or encryption.
_CORRUPT_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def _check_checkpoint(path: Path) -> None:
    """Verify the CRC of each archive member, which `torch.load` does not."""
    try:
        with zipfile.ZipFile(path) as archive:
            if not any(name.endswith("/data.pkl") for name in archive.namelist()):
                raise ValueError("it is not a PyTorch archive")
            if (corrupt_member := archive.testzip()) is not None:
                raise ValueError(f"bad CRC in {corrupt_member}")
    except _CORRUPT_ZIP_ERRORS as error:
        raise ValueError(
            f"`checkpoint` file {path} is corrupt or incomplete ({error}). "
            "Set `checkpoint` to a new path."
        ) from error


class ResumeCheckpoint(Checkpoint):
    """Save the training state at the end of an epoch, overwriting the file at `path`."""

    def __init__(self, path: Path) -> None:
        if path.exists():
            _check_checkpoint(path)
        self.path = path
        self._next_save_time = 0.0

    def on_train_epoch_end(self, trainer: Trainer, plan: LightningModule) -> None:
        """Write the checkpoint if one is due."""
        start_time = time.monotonic()
        is_due = trainer.is_last_batch and (start_time >= self._next_save_time or plan.is_finished)
        if trainer.strategy.broadcast(is_due):  # All ranks participate; rank 0 writes.
            with (
                write_atomically(self.path)
                if trainer.is_global_zero
                else nullcontext(self.path) as temporary_path
            ):
                trainer.save_checkpoint(temporary_path, weights_only=False)
            self._next_save_time = start_time + (time.monotonic() - start_time) / _MAX_TIME_FRACTION


def read_epoch_count(path: Path, fingerprint: str) -> int | None:
    """Return the length of the fit that wrote the checkpoint `path`, if it has `fingerprint`."""
    if not path.exists():
        return None
    _check_checkpoint(path)
    identity = torch.load(path, "cpu", weights_only=True).get("totalvi", {})
    return identity["n_epochs"] if fingerprint in identity.values() else None
