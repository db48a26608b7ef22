"""Prevent CUDA initialization in a CPU fit. Lightning and PyTorch have no public option for it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from lightning.pytorch.trainer import trainer
from torch.optim import Optimizer


@contextmanager
def _replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set attribute `name` of `owner` to `value` within the block, if the attribute exists."""
    if not hasattr(owner, name):
        yield
        return
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def disable_cuda_initialization() -> Iterator[None]:
    """Disable two checks that initialize CUDA if a GPU is present, even in a CPU fit.

    Lightning saves every GPU's random state around its sanity check, which is disabled here, and
    the optimizer checks at each step whether a CUDA graph is being captured.
    """
    graph_check = "_accelerator_graph_capture_health_check"
    with (
        _replace_attribute(trainer, "isolate_rng", nullcontext),
        _replace_attribute(Optimizer, graph_check, lambda _: None),
    ):
        yield
