"""Extension of a fitted module to a query. The outputs for the reference cells do not change.

The query gets a copy of the encoder, and the decoders get weights for its batches and categories.
All other parameters are frozen.
"""

from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from totalvi.module._config import DataDimensions
from totalvi.module._layers import DESIGN_GAIN
from totalvi.module._module import TotalVIModule

_MASKED_LOGIT_OFFSET = -30.0  # Added to the logit of a masked gene.


def _extend_weights(
    weights: Tensor,
    target_shape: torch.Size,
    old_dimensions: DataDimensions,
    new_dimensions: DataDimensions,
) -> Tensor:
    """Add rows to a per-batch table, or columns to a layer whose last inputs are the design."""
    if weights.shape == target_shape:
        return weights
    if len(weights) < target_shape[0]:
        mean_row = weights.float().mean(0, keepdim=True).to(weights.dtype)
        return torch.cat([weights, mean_row.expand(target_shape[0] - len(weights), -1)])
    feature_columns, *level_blocks, continuous = weights.split(
        [
            weights.shape[1] - old_dimensions.design_width,
            *old_dimensions.level_counts,
            old_dimensions.n_continuous,
        ],
        dim=1,
    )
    extended_blocks = [
        torch.cat(
            [block, block.mean(1, keepdim=True).expand(-1, new_level_count - block.shape[1])], dim=1
        )
        for block, new_level_count in zip(level_blocks, new_dimensions.level_counts, strict=True)
    ]
    return torch.cat([feature_columns, *extended_blocks, continuous], dim=1)


@torch.no_grad()
def extend_module(reference: TotalVIModule, level_counts: list[int]) -> TotalVIModule:
    """Return a copy extended to `level_counts`. New levels start at their covariate's mean."""
    old_dimensions = reference.dimensions
    new_dimensions = replace(
        old_dimensions,
        level_counts=level_counts,
        previous_level_counts=[*old_dimensions.previous_level_counts, old_dimensions.level_counts],
    )
    with torch.random.fork_rng([]):
        module = TotalVIModule(reference.config, new_dimensions)
    weights = reference.state_dict() | reference.encoder.state_dict(
        prefix=f"query_encoders.{len(old_dimensions.previous_level_counts)}."
    )
    module.load_state_dict(
        {
            name: _extend_weights(
                weights[name].cpu(), initial_tensor.shape, old_dimensions, new_dimensions
            )
            for name, initial_tensor in module.state_dict().items()
        }
    )
    if (calibration := reference.protein_decoder.calibration) is not None:
        module.protein_decoder.calibration = calibration.copy_with_batches(new_dimensions.n_batches)
    return module.eval()


@torch.no_grad()
def mask_genes(module: TotalVIModule, is_masked: Tensor) -> None:
    """Mask genes in the new batches; `is_masked` is new batches x genes."""
    dimensions, output_weight = module.dimensions, module.rna_decoder.output.weight
    first_column = (
        output_weight.shape[1] - dimensions.design_width + dimensions.n_batches - len(is_masked)
    )
    output_weight[:, first_column : first_column + len(is_masked)] += is_masked.T * (
        _MASKED_LOGIT_OFFSET / DESIGN_GAIN
    )
    # The encoder centers its input, so a zero center imputes a missing gene with its mean.
    module.query_encoders[-1].get_buffer("gene_center")[is_masked.all(0)] = 0


def get_trainable_masks(module: TotalVIModule) -> dict[Tensor, Tensor]:
    """Return a mask of the latest query's entries for each non-encoder parameter that has any."""
    dimensions = module.dimensions
    *previous_level_counts, level_counts = dimensions.previous_level_counts
    with torch.device("meta"):
        previous_module = TotalVIModule(
            module.config,
            replace(
                dimensions, level_counts=level_counts, previous_level_counts=previous_level_counts
            ),
        )
    masks = {}
    for name, weights in module.named_parameters():
        if "encoder" in name or weights.shape == previous_module.get_parameter(name).shape:
            continue
        mask = masks[weights] = torch.zeros_like(weights)
        if len(weights) > len(previous_module.get_parameter(name)):
            mask[level_counts[0] :] = 1
            continue
        start_columns = accumulate(
            dimensions.level_counts, initial=weights.shape[1] - dimensions.design_width
        )
        for start, old_level_count, new_level_count in zip(
            start_columns, level_counts, dimensions.level_counts, strict=False
        ):
            mask[:, start + old_level_count : start + new_level_count] = 1
    return masks


@torch.no_grad()
def average_rna_batch_effects(module: TotalVIModule, has_rna: Tensor) -> None:
    """Give the batches without RNA the mean RNA parameters of those for which `has_rna` is true."""
    width = module.dimensions.design_width
    tables: list[Tensor] = [module.log_dispersion]
    for layer in (module.rna_decoder.hidden, module.rna_decoder.output):
        tables.append(layer.weight.T[-width:][: len(has_rna)])
    for table in tables:
        if len(table) == len(has_rna):
            table[~has_rna] = table[has_rna].mean(0)
