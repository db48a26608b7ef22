"""Support for `scvi.train.SaveCheckpoint`, which assumes scvi-tools' trainer and file format."""

from collections.abc import Callable

from lightning.pytorch import Callback, LightningModule, Trainer
from scvi.model.base import BaseModelClass
from scvi.train import SaveCheckpoint


class _SaveCheckpointAdapter(Callback):
    """Attach the model to the trainer, and restore the best weights without `model.pt`."""

    def __init__(
        self, checkpoint: SaveCheckpoint, model: BaseModelClass, prepare_save: Callable[[], None]
    ) -> None:
        self.checkpoint, self.model, self.prepare_save = checkpoint, model, prepare_save
        self.load_best_on_end = checkpoint.load_best_on_end
        self.check_nan_gradients = checkpoint.check_nan_gradients
        self.was_trained = model.is_trained

    def setup(self, trainer: Trainer, plan: LightningModule, stage: str) -> None:
        """Disable the two options that unpickle `model.pt`."""
        vars(trainer)["_model"] = self.model
        self.checkpoint.load_best_on_end = self.checkpoint.check_nan_gradients = False

    def on_save_checkpoint(self, *_: object, **__: object) -> None:
        """Call `prepare_save` before `SaveCheckpoint` saves the model in the same hook."""
        self.prepare_save()

    def on_train_end(self, trainer: Trainer, plan: LightningModule) -> None:
        """Load the best weights, if requested."""
        if self.load_best_on_end and (path := self.checkpoint.best_model_path):
            best_model = self.model.load(path, adata=False, accelerator="cpu")
            self.model.module.load_state_dict(best_model.module.state_dict())

    def teardown(self, *_: object, **__: object) -> None:
        """Restore the callback's options, and undo its changes to the model's attributes."""
        self.model.is_trained = self.was_trained
        self.checkpoint.load_best_on_end = self.load_best_on_end
        self.checkpoint.check_nan_gradients = self.check_nan_gradients
        vars(self.model).pop("trainer", None)

    on_exception = teardown


def adapt_scvi_callbacks(
    callbacks: list[Callback], model: BaseModelClass, prepare_save: Callable[[], None]
) -> list[Callback]:
    """Return `callbacks`, with an adapter for each `SaveCheckpoint`."""
    checkpoints = [callback for callback in callbacks if isinstance(callback, SaveCheckpoint)]
    return [
        *callbacks,
        *(_SaveCheckpointAdapter(callback, model, prepare_save) for callback in checkpoints),
    ]
