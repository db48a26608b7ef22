"""Validation of a new model's configuration, and initialization of its weights."""

from typing import get_args, get_type_hints

import numpy as np
import torch

from totalvi._utils.names import check_choice
from totalvi.data import CellData, SetupConfig
from totalvi.data.dataset import build_level_table, clip_outlier_counts
from totalvi.module import DataDimensions, ModuleConfig, TotalVIModule
from totalvi.train import summarize_protein, summarize_rna

_MAX_SIZES = {"n_latent": 512, "n_hidden": 4_096, "n_layers_decoder": 8}


def check_config(config: ModuleConfig) -> None:
    """Raise `ValueError` if a field of `config` is out of range."""
    for name, annotation in get_type_hints(ModuleConfig).items():
        if options := get_args(annotation):
            check_choice(getattr(config, name), options, description=f"`{name}`")
    for name, maximum in _MAX_SIZES.items():
        is_simplex = name == "n_latent" and config.latent_distribution == "ln"
        minimum = 2 if is_simplex or name == "n_hidden" else 1
        if not minimum <= getattr(config, name) <= maximum:
            raise ValueError(
                f"`{name}` must be from {minimum} to {maximum}, got {getattr(config, name)}."
            )
    if not 0 <= config.dropout_rate < 1:
        raise ValueError(f"`dropout_rate` must be in [0, 1), got {config.dropout_rate}.")


def create_module(
    config: ModuleConfig, setup: SetupConfig, cells: CellData, seed: int
) -> TotalVIModule:
    """Return an untrained module, initialized from `seed` and the statistics of `cells`."""
    schema = cells.schema
    level_counts = [len(levels) for levels in schema.levels]
    dimensions = DataDimensions(
        len(schema.genes),
        len(schema.proteins),
        level_counts,
        len(setup.continuous_keys),
        n_labels=len(schema.labels),
    )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        module = TotalVIModule(config, dimensions)
    clipped_cells = clip_outlier_counts(cells)
    protein_statistics = summarize_protein(
        clipped_cells, setup.isotype_controls * config.shares_background
    )
    if (shared_background := module.protein_decoder.shared) is not None:
        tables = [
            build_level_table(levels, schema) for levels in (setup.ambient, setup.background_prior)
        ]
        shared_background.is_level_known.copy_(torch.from_numpy(~np.isnan(tables).all((0, 1))))
        shared_background.is_control.copy_(
            torch.from_numpy(np.isin(schema.proteins, setup.isotype_controls))
        )
    module.initialize_parameters(summarize_rna(clipped_cells), protein_statistics)
    return module
