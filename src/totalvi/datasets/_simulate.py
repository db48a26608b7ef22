"""Simulated CITE-seq data with ground truth, from a generative process other than the model's."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.limits import check_size
from totalvi._utils.warning_filters import MUDATA_WARNING_PATTERN, suppress_warnings
from totalvi.data import keys

_CHUNK_SIZE = 2**22
_N_PROGRAMS = 4
_ANTIBODY_KINDS = ["marker", "ambient only", "ubiquitous", "isotype"]


def simulate(
    n_cells: int = 3_000,
    n_genes: int = 1_000,
    n_proteins: int = 24,
    *,
    n_isotypes: int | None = None,
    cell_types: int | Sequence[float] = 6,
    n_batches: int = 2,
    n_donors: int = 4,
    rna_depth: float = 1_500,
    effect_fraction: float = 0.1,
    effect_fold_change: float = 2,
    n_ambient_only: int = 0,
    n_ubiquitous: int = 0,
    n_empty: int = 0,
    seed: int = 0,
) -> MuData:
    """Simulate a CITE-seq experiment.

    RNA counts are Poisson around log-normal bursts of each cell's expression profile, plus 2%
    ambient RNA. An antibody's count is Poisson around the *sum* of specific binding, non-specific
    binding and ambient antibody. The model assumes neither.

    Parameters
    ----------
    n_cells, n_genes, n_proteins
        The size of the data. `n_proteins` includes the isotype controls.
    n_isotypes
        Antibodies that bind nothing specifically. By default one in eight, at most four.
    cell_types
        The number of cell types, or their proportions. Cells of the first type mature along a
        trajectory towards the second.
    n_batches
        Batches differ in depth, gene capture, staining and ambient antibody.
    n_donors
        Donors differ in gene and protein levels. Every second donor is a case.
    rna_depth
        The median RNA count of a cell.
    effect_fraction, effect_fold_change
        The fraction of genes and of proteins that increase or decrease in cases, and their fold
        change.
    n_ambient_only, n_ubiquitous
        The last non-isotype antibodies are `n_ambient_only` that bind nothing but are 30 times as
        concentrated, followed by `n_ubiquitous` whose target has a low level on every cell.
    n_empty
        The number of empty droplets in each batch.
    seed
        The same seed gives the same data.

    Returns
    -------
    Counts in the modalities ``"rna"`` and ``"prot"``, with the ground truth:

    - ``obs`` of ``"rna"``: ``cell_type``, ``pseudotime`` (NaN off the trajectory), ``batch``,
      ``donor`` and ``condition``.
    - ``var`` of each modality: ``effect_log2``, the log2 fold change in cases. For RNA also
      ``marker_of``; for protein ``isotype_control``, ``kind``, ``gene`` and ``ambient``.
    - ``layers`` of ``"prot"``: ``true_signal`` (zero where the cell lacks the protein) and
      ``true_background``, as expected counts.
    - ``uns["empty_droplets"]``, if there are any: for each batch a table of their protein counts.

    Examples
    --------
    >>> simulate(200, 50, 8)["prot"].shape
    (200, 8)
    """
    n_isotypes = min(4, n_proteins // 8) if n_isotypes is None else n_isotypes
    proportions = np.asarray(cell_types, float)
    proportions = 0.75 ** np.arange(int(proportions)) if proportions.ndim == 0 else proportions
    sizes = {"n_cells": n_cells, "n_genes": n_genes, "n_proteins": n_proteins}
    sizes |= {"n_batches": n_batches, "n_donors": n_donors, "cell_types": len(proportions)}
    for name, value in {
        **sizes,
        "rna_depth": rna_depth,
        "effect_fold_change": effect_fold_change,
    }.items():
        if not value > 0:
            raise ValueError(f"`{name}` must be positive, got {value}.")
    if seed < 0:
        raise ValueError(f"`seed` must be non-negative, got {seed}.")
    if not (proportions > 0).all():
        raise ValueError(f"The proportions in `cell_types` must be positive, got {cell_types}.")
    if not 0 <= n_isotypes <= n_proteins:
        raise ValueError(
            f"`n_isotypes` must be in [0, `n_proteins`={n_proteins}], got {n_isotypes}."
        )
    if not 0 <= effect_fraction <= 1:
        raise ValueError(f"`effect_fraction` must be in [0, 1], got {effect_fraction}.")
    for name, value in {
        "n_ambient_only": n_ambient_only,
        "n_ubiquitous": n_ubiquitous,
        "n_empty": n_empty,
    }.items():
        if value < 0:
            raise ValueError(f"`{name}` must be non-negative, got {value}.")
    if n_isotypes + n_ambient_only + n_ubiquitous > n_proteins:
        raise ValueError(
            "`n_isotypes` + `n_ambient_only` + `n_ubiquitous` must be at most "
            f"`n_proteins`={n_proteins}, got {n_isotypes} + {n_ambient_only} + {n_ubiquitous}."
        )
    check_size(n_empty * n_batches, "cells", location="The simulation's empty droplets")
    for kind in ("cells", "genes", "proteins"):
        check_size(sizes[f"n_{kind}"], kind, location="The simulation")

    rng = np.random.default_rng(seed)
    obs = _simulate_obs(rng, n_cells, proportions / proportions.sum(), n_batches, n_donors)
    gene_effect, target_effect = (
        _sample_effects(rng, n_features, effect_fraction, effect_fold_change)
        for n_features in (n_genes, n_proteins - n_isotypes)
    )
    # The level of each target protein in each cell type: absent (0), dim (0.25) or bright (1).
    target_levels = rng.choice(
        np.array([0.0, 0.25, 1.0]), (len(proportions), len(target_effect)), p=[0.65, 0.1, 0.25]
    )
    target_levels[
        np.arange(len(target_effect)) % len(proportions), np.arange(len(target_effect))
    ] = 1
    n_markers = len(target_effect) - n_ambient_only - n_ubiquitous
    antibody_kinds = np.repeat(
        _ANTIBODY_KINDS, [n_markers, n_ambient_only, n_ubiquitous, n_isotypes]
    )
    target_levels[:, n_markers:] = np.repeat([0, 0.25], [n_ambient_only, n_ubiquitous])
    cell_size = rng.lognormal(0, 0.2, len(proportions))[
        _get_codes(obs, "cell_type")
    ] * rng.lognormal(0, 0.2, n_cells)

    rna = _simulate_rna(rng, obs, cell_size * rna_depth, gene_effect, target_levels)
    protein, ambient_counts = _simulate_protein(
        rng, obs, cell_size, target_effect, target_levels, antibody_kinds
    )
    encoding_genes = rna.var_names[: len(target_effect)].tolist()
    protein.var["gene"] = encoding_genes + [""] * (n_proteins - len(encoding_genes))
    with suppress_warnings(MUDATA_WARNING_PATTERN):
        mdata = MuData({keys.RNA: rna, keys.PROTEIN: protein})
    if n_empty:
        # The log depth of real empty droplets has a standard deviation of about 0.3.
        mdata.uns["empty_droplets"] = {
            batch: pd.DataFrame(
                rng.poisson(ambient_level.to_numpy() * rng.lognormal(0, 0.3, (n_empty, 1))),
                [f"{batch}-empty{index + 1}" for index in range(n_empty)],
                protein.var_names,
            )
            for batch, ambient_level in pd.DataFrame(ambient_counts)
            .groupby(obs["batch"].to_numpy(str))
            .mean()
            .iterrows()
        }
    return mdata


def _get_codes(obs: pd.DataFrame, key: str) -> NDArray[np.intp]:
    return obs[key].cat.codes.to_numpy(np.intp)


def _simulate_obs(
    rng: np.random.Generator,
    n_cells: int,
    proportions: NDArray[np.float64],
    n_batches: int,
    n_donors: int,
) -> pd.DataFrame:
    def make_categorical(
        prefix: str, codes: NDArray[np.int64], category_count: int
    ) -> pd.Categorical:
        return pd.Categorical.from_codes(
            codes, pd.Index([f"{prefix}{index + 1}" for index in range(category_count)])
        )

    cell_type = rng.choice(len(proportions), n_cells, p=proportions)
    donor = rng.integers(n_donors, size=n_cells)
    return pd.DataFrame(
        {
            "cell_type": make_categorical("type", cell_type, len(proportions)),
            "pseudotime": np.where(cell_type == 0, rng.random(n_cells), np.nan),
            "batch": make_categorical("batch", rng.integers(n_batches, size=n_cells), n_batches),
            "donor": make_categorical("donor", donor, n_donors),
            "condition": pd.Categorical.from_codes(donor % 2, pd.Index(["control", "case"])),
        },
        index=[f"cell{index + 1}" for index in range(n_cells)],
    )


def _sample_effects(
    rng: np.random.Generator, n_features: int, fraction: float, fold_change: float
) -> NDArray[np.float64]:
    """Return the log2 fold change of each feature in cases."""
    is_changed = rng.permutation(n_features) < round(fraction * n_features)
    return np.where(is_changed, rng.choice([-1, 1], n_features) * np.log2(fold_change), 0)


def _interpolate_profiles(
    obs: pd.DataFrame, profiles: NDArray[np.floating]
) -> NDArray[np.floating]:
    """Return each cell's row of `profiles`, moved toward row 1 by 0.6 × its pseudotime."""
    progress = 0.6 * obs["pseudotime"].fillna(0).to_numpy(profiles.dtype)[:, None]
    type_profiles = profiles[_get_codes(obs, "cell_type")]
    return type_profiles + progress * (profiles[1 % len(profiles)] - type_profiles)


def _simulate_rna(
    rng: np.random.Generator,
    obs: pd.DataFrame,
    depth: NDArray[np.float64],
    log2_effect: NDArray[np.float64],
    target_levels: NDArray[np.float64],
) -> AnnData:
    n_genes = len(log2_effect)
    cell_types = obs["cell_type"].cat.categories
    n_batches, n_donors = (len(obs[key].cat.categories) for key in ("batch", "donor"))
    baseline = rng.normal(0, 1.5, n_genes)
    marker_of = np.where(
        rng.random(n_genes) < 0.25, rng.integers(len(cell_types), size=n_genes), -1
    )
    is_marker = marker_of == np.arange(len(cell_types))[:, None]
    profiles = (
        baseline + rng.normal(0, 0.25, is_marker.shape) + is_marker * rng.uniform(1, 3, n_genes)
    )
    # The first genes encode the target proteins, so their expression depends on `target_levels`.
    n_encoding = min(n_genes, target_levels.shape[1])
    profiles[:, :n_encoding] = np.log(0.15 + 5 * target_levels[:, :n_encoding])
    marker_of[:n_encoding] = -1
    programs = rng.normal(0, 0.5, (_N_PROGRAMS, n_genes)) * (
        rng.random((_N_PROGRAMS, n_genes)) < 0.1
    )
    batch_effects = rng.normal(0, 0.25, (n_batches, n_genes))
    donor_effects = rng.normal(0, 0.1, (n_donors, n_genes)) + np.outer(
        np.arange(n_donors) % 2, log2_effect * np.log(2)
    )
    burst_scale = rng.uniform(0.2, 0.7, n_genes)
    ambient_profile = np.exp(profiles).sum(0) / np.exp(profiles).sum()
    depth = (
        depth
        * rng.lognormal(0, 0.2, n_batches)[_get_codes(obs, "batch")]
        * rng.lognormal(0, 0.3, len(obs))
    )

    chunks = []
    rows_per_chunk = max(1, _CHUNK_SIZE // n_genes)
    for start in range(0, len(obs), rows_per_chunk):
        chunk_obs = obs.iloc[start : start + rows_per_chunk]
        log_expression = (
            _interpolate_profiles(chunk_obs, profiles)
            + batch_effects[_get_codes(chunk_obs, "batch")]
            + donor_effects[_get_codes(chunk_obs, "donor")]
        )
        log_expression += rng.normal(size=(len(chunk_obs), _N_PROGRAMS)) @ programs
        log_expression += burst_scale * rng.standard_normal(log_expression.shape, np.float32)
        transcripts = np.exp(log_expression, out=log_expression)
        fractions = 0.98 * transcripts / transcripts.sum(1, keepdims=True) + 0.02 * ambient_profile
        chunks.append(
            sparse.csr_matrix(
                rng.poisson(fractions * depth[start : start + rows_per_chunk, None]).astype(
                    np.int32
                )
            )
        )
    var = pd.DataFrame(
        {"marker_of": pd.Categorical.from_codes(marker_of, cell_types), "effect_log2": log2_effect},
        index=[f"gene{index + 1}" for index in range(n_genes)],
    )
    return AnnData(sparse.vstack(chunks, format="csr"), obs=obs.copy(), var=var)


def _simulate_protein(
    rng: np.random.Generator,
    obs: pd.DataFrame,
    cell_size: NDArray[np.float64],
    log2_effect: NDArray[np.float64],
    target_levels: NDArray[np.float64],
    antibody_kinds: NDArray[np.str_],
) -> tuple[AnnData, NDArray[np.float64]]:
    """Return the protein AnnData, and the ambient component of each cell's expected counts."""
    n_targets, n_proteins = len(log2_effect), len(antibody_kinds)
    n_isotypes = n_proteins - n_targets
    log2_effect, target_levels = (
        np.pad(log2_effect, (0, n_isotypes)),
        np.pad(target_levels, ((0, 0), (0, n_isotypes))),
    )

    def sample_group_factors(
        key: str, sigma: float, n_columns: int = n_proteins
    ) -> NDArray[np.float64]:
        return rng.lognormal(0, sigma, (len(obs[key].cat.categories), n_columns))[
            _get_codes(obs, key)
        ]

    concentration = rng.lognormal(np.log(6), 0.8, n_proteins) * 30 ** (
        antibody_kinds == "ambient only"
    )
    depth = sample_group_factors("batch", 0.25, 1) * rng.lognormal(0, 0.2, (len(obs), 1))
    brightness = concentration * rng.lognormal(np.log(40), 0.5, n_proteins)
    cell_levels = _interpolate_profiles(obs, target_levels)
    # Levels up to 0.2 become 0, so the signal stays distinct from background on the trajectory.
    signal = np.where(cell_levels > 0.2, cell_levels, 0) * brightness * cell_size[:, None] * depth
    signal *= (
        sample_group_factors("batch", 0.2)
        * sample_group_factors("donor", 0.1)
        * rng.lognormal(0, 0.3, signal.shape)
    )
    signal *= 2 ** np.outer(_get_codes(obs, "condition"), log2_effect)
    nonspecific_binding = sample_group_factors("cell_type", 0.4, 1) * rng.lognormal(
        0, 0.5, (len(obs), 1)
    )
    nonspecific_factor = nonspecific_binding * rng.lognormal(np.log(0.4), 0.4, n_proteins)
    ambient_factor = sample_group_factors("batch", 0.3)
    background = concentration * (ambient_factor + nonspecific_factor) * depth

    names = [f"protein{index + 1}" for index in range(n_targets)] + [
        f"isotype{index + 1}" for index in range(n_isotypes)
    ]
    var = pd.DataFrame(
        {
            keys.ISOTYPE_CONTROL: np.arange(n_proteins) >= n_targets,
            "kind": pd.Categorical(antibody_kinds),
            "ambient": concentration,
            "effect_log2": log2_effect,
        },
        index=names,
    )
    layers = {
        "true_signal": signal.astype(np.float32),
        "true_background": background.astype(np.float32),
    }
    counts = rng.poisson(signal + background).astype(np.int32)
    protein = AnnData(counts, obs=pd.DataFrame(index=obs.index), var=var, layers=layers)
    return protein, concentration * ambient_factor * depth
