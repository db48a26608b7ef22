"""The optimizer, with the learning rate and regularization of each parameter group."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from totalvi.module import TotalVIModule
from totalvi.train._soap import Soap

# Precisions of normal priors on the two layers with one weight vector per gene. Unlike decoupled
# weight decay, a prior shrinks the weights of rare genes most, and weakens as `n_cells` increases.
_ENCODER_PRECISION, _DECODER_PRECISION = 100.0, 130.0
_ENCODER_LR_MULTIPLIER, _DECODER_LR_MULTIPLIER = 0.5, 0.6
_HIDDEN_LR_MULTIPLIER, _GLOBAL_LR_MULTIPLIER = 1.5, 6.0
_QUERY_GLOBAL_LR_MULTIPLIER = 5.0
# Rotation leaves rounding error where a gradient is zero, which Adam must not amplify.
_ROTATED_EPSILON = 1e-6
_WEIGHT_DECAY = 0.1
# A query's encoder is initialized from the reference's, and should stay close to it.
_QUERY_GENE_LR_MULTIPLIER, _QUERY_ENCODER_LR_MULTIPLIER = 0.1, 0.3


def make_optimizer(module: TotalVIModule, *, learning_rate: float, n_cells: int) -> Soap:
    """Return the recipe's optimizer. Each group has its `peak_lr`, for the schedule to scale."""

    def create_group(
        weights: Sequence[Tensor], lr_multiplier: float = 1.0, **options: Any
    ) -> dict[str, Any]:
        return {"params": list(weights), "peak_lr": lr_multiplier * learning_rate, **options}

    if (decay := module.config.get_recipe().uniform_weight_decay) is not None:
        return Soap([create_group(list(module.parameters()), weight_decay=decay)], fused=True)
    groups = [
        create_group(
            [module.encoder.gene_weight],
            _ENCODER_LR_MULTIPLIER,
            weight_decay=_ENCODER_PRECISION / n_cells,
        ),
        create_group(
            [module.rna_decoder.output.weight],
            _DECODER_LR_MULTIPLIER,
            rotated_decay=_DECODER_PRECISION / n_cells,
            eps=_ROTATED_EPSILON,
        ),
        # Dispersions and background priors start far from their optima, and no other parameter can
        # compensate, so they use a higher learning rate.
        create_group(
            [module.log_dispersion, *module.protein_decoder.parameters(recurse=False)],
            _GLOBAL_LR_MULTIPLIER,
        ),
    ]
    grouped_parameters = {weights for group in groups for weights in group["params"]}
    remaining_parameters = [
        weights for weights in module.parameters() if weights not in grouped_parameters
    ]
    groups += [
        create_group(
            [weights for weights in remaining_parameters if weights.ndim > 1],
            _HIDDEN_LR_MULTIPLIER,
            rotated_decay=_WEIGHT_DECAY,
            eps=_ROTATED_EPSILON,
            decoupled_weight_decay=True,
        ),
        create_group(
            [weights for weights in remaining_parameters if weights.ndim == 1],
            _HIDDEN_LR_MULTIPLIER,
        ),
    ]
    return Soap(groups, betas=(0.85, 0.95), fused=True)


def make_query_optimizer(
    module: TotalVIModule, shared_parameters: Sequence[Tensor], *, learning_rate: float
) -> Soap:
    """Return Adam for the query's encoder and for the `shared_parameters` of the reference.

    It has no weight decay, so an entry whose gradient is always zero does not change.
    """
    encoder_parameters = dict(module.query_encoders[-1].named_parameters())
    global_parameters = {module.log_dispersion, *module.protein_decoder.parameters(recurse=False)}
    parameters_and_multipliers = [
        ([encoder_parameters.pop("gene_weight")], _QUERY_GENE_LR_MULTIPLIER),
        (list(encoder_parameters.values()), _QUERY_ENCODER_LR_MULTIPLIER),
        (
            [weights for weights in shared_parameters if weights in global_parameters],
            _QUERY_GLOBAL_LR_MULTIPLIER,
        ),
        ([weights for weights in shared_parameters if weights not in global_parameters], 1.0),
    ]
    groups = [
        {"params": weights, "peak_lr": lr_multiplier * learning_rate}
        for weights, lr_multiplier in parameters_and_multipliers
    ]
    return Soap(groups, betas=(0.9, 0.99), fused=True)
