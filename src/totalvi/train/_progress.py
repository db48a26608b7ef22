"""One progress bar for the whole fit."""

import sys
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm.auto import tqdm


class ProgressCallback(Callback):
    """A progress bar over steps, not epochs, so the remaining time shows early on large data."""

    def __init__(self, n_steps: int) -> None:
        self.n_steps = n_steps
        self.bar: tqdm[Any] | None = None

    def on_train_start(self, trainer: Trainer, plan: LightningModule) -> None:
        """Open the bar at `trainer.global_step`, which is non-zero for a resumed fit."""
        self.bar = tqdm(
            desc="Fitting",
            total=self.n_steps,
            initial=trainer.global_step,
            bar_format="{l_bar}{bar}| {elapsed} elapsed, {remaining} left{postfix}",
            mininterval=0.25 if sys.stderr.isatty() or "ipykernel" in sys.modules else 5,
            smoothing=0.05,
            disable=not trainer.is_global_zero,
        )

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Advance the bar by one step."""
        if self.bar is not None:
            self.bar.update()

    def on_validation_end(self, trainer: Trainer, plan: LightningModule) -> None:
        """Show the latest validation loss."""
        loss = trainer.callback_metrics.get("elbo_validation")
        if self.bar is not None and loss is not None:
            self.bar.set_postfix_str(f"validation loss {float(loss):.1f}", refresh=False)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Close the bar."""
        if self.bar is not None:
            self.bar.close()

    on_exception = on_train_end
