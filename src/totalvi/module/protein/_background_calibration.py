"""The fitted background model, as the tensors that queries read."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from totalvi.module._layers import select_batch_rows

BATCH_TABLES = ("log_level", "log_threshold", "is_undetermined")


class BackgroundCalibration(nn.Module):
    """Each protein's background, and the threshold above which an expected count is signal.

    Both are log counts, linear in a cell's nonspecific binding. The calibration is estimated after
    training and is not used by the likelihood, so it is not in the module's `state_dict`.
    """

    binding_weight: Tensor
    """The linear map from the protein decoder's hidden units to the nonspecific binding."""
    binding_bias: Tensor
    loading: Tensor
    """For each protein, the slope of its log background in the nonspecific binding."""
    log_level: Tensor
    """Batches x proteins: the background at a nonspecific binding of zero."""
    log_threshold: Tensor
    """Batches x proteins, on the same scale. Infinite for isotype controls."""
    is_undetermined: Tensor
    """Batches x proteins: whether there are too few negative cells to determine the level."""
    outlier_probability: Tensor
    """2 x proteins: the prior probability of a negative, and a positive, outlier given z."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def copy_with_batches(self, batch_count: int) -> "BackgroundCalibration":
        """Return a copy on the CPU for `batch_count` batches. New batches copy batch 0."""
        tensors = {name: tensor.cpu().clone() for name, tensor in self.named_buffers()}
        rows = torch.arange(batch_count)
        rows[len(self.log_level) :] = 0
        return BackgroundCalibration(tensors | {name: tensors[name][rows] for name in BATCH_TABLES})

    def predict_binding(self, features: Tensor) -> Tensor:
        """Return the nonspecific binding for the protein decoder's hidden units, as ... x 1."""
        return (features @ self.binding_weight + self.binding_bias)[..., None]

    def forward(
        self, features: Tensor, batch: Tensor, proteins: Tensor | slice
    ) -> tuple[Tensor, Tensor]:
        """Return the log background and the log threshold of `proteins` for each cell."""
        shift = self.predict_binding(features) * self.loading[proteins]
        return (
            shift + select_batch_rows(self.log_level[:, proteins], batch),
            shift.add_(select_batch_rows(self.log_threshold[:, proteins], batch)),
        )
