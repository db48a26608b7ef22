import signal

import pytest
from lightning.pytorch import Callback


class CallAtStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, plan, *_):
        if trainer.global_step == self.step:
            self.action(plan)


def raise_sigint(_plan):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def call_at_step():
    """A factory of callbacks that call `action(plan)` before training step `step`."""
    return CallAtStep


@pytest.fixture
def interrupt_at_step():
    """A factory of callbacks that raise SIGINT before training step `step`."""
    return lambda step: CallAtStep(step, raise_sigint)
