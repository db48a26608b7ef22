"""The design of a comparison between conditions, with donors as the replicates."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.names import check_choice, format_names, to_name_list
from totalvi.data import Container, Keys
from totalvi.data.dataset import read_groups
from totalvi.data.setup import find_obs_columns, read_obs_column

EFFECT_COLUMN = 1
"""The column of a design matrix that holds the condition."""

_CONTROL_NAMES = {
    *("control", "ctrl", "healthy", "hc", "hd", "normal", "baseline", "wt", "wildtype"),
    *("untreated", "unstimulated", "vehicle", "mock", "placebo", "healthycontrol", "false", "no"),
}
# Above this factor on the variance of the effect, the batches are confounded with the condition.
_MAX_VARIANCE_INFLATION = 10


class DesignProblem(StrEnum):
    """Why a design allows no test. The values appear in the column ``note``."""

    TOO_FEW_DONORS = "too few donors"
    CONFOUNDED = "confounded"


_HINTS = {
    DesignProblem.TOO_FEW_DONORS: "Each condition needs at least two donors, preferably three, and "
    "the design needs more samples than terms.",
    DesignProblem.CONFOUNDED: "The condition cannot be told apart from `covariate_keys`.",
}


class Design(NamedTuple):
    """The design matrix of some replicates."""

    matrix: NDArray[np.float64]
    """Replicates x (intercept, condition, other terms)."""
    case_count: int
    control_count: int
    problem: DesignProblem | None
    is_batch_confounded: bool

    @property
    def residual_dof(self) -> int:
        """The residual degrees of freedom."""
        return self.matrix.shape[0] - self.matrix.shape[1]

    def get_columns(self) -> dict[str, Any]:
        """Return the columns of a result table that describe the design."""
        note = self.problem or ("confounded with batch" if self.is_batch_confounded else "")
        return {"n_case": self.case_count, "n_control": self.control_count, "note": str(note)}


def build_membership(codes: NDArray[np.integer], level_count: int) -> sparse.csr_array:
    """Return the levels x cells matrix that sums cells. A code of -1 is in no level."""
    cells = np.flatnonzero(codes >= 0)
    shape = level_count, len(codes)
    return sparse.csr_array((np.ones(len(cells)), (codes[cells], cells)), shape)


def _append_independent(matrix: NDArray[np.float64], terms: NDArray[Any]) -> NDArray[np.float64]:
    """Append each column of `terms` that increases the rank."""
    for term in terms.T:
        residual = term - matrix @ np.linalg.lstsq(matrix, term)[0]
        if np.abs(residual).max() > 1e-8:
            matrix = np.column_stack([matrix, term])
    return matrix


def _compute_residual_sum_of_squares(
    values: NDArray[np.float64], terms: NDArray[np.float64]
) -> float:
    return float(np.square(values - terms @ np.linalg.lstsq(terms, values)[0]).sum())


def _is_paired(donors: NDArray[Any], exposure: NDArray[np.float64], *, is_binary: bool) -> bool:
    """Return whether donors get a term each, which discards those that have one replicate."""
    repeated_count = int((pd.Series(donors).value_counts() > 1).sum())
    total = min(exposure.sum(), (1 - exposure).sum()) if is_binary else len(np.unique(donors))
    return bool(repeated_count >= max(2, total - repeated_count))


@dataclass(frozen=True)
class Comparison:
    """One contrast. A replicate is all cells of one donor that have one value of the condition."""

    name: str
    replicate_index: NDArray[np.intp]
    """For each cell, its replicate or -1."""
    donors: NDArray[np.intp]
    exposure: NDArray[np.float64]
    """For each replicate: 1 for case and 0 for control, or the value of a continuous condition."""
    is_binary: bool
    covariates: NDArray[np.float64]
    batch_fractions: NDArray[np.float64]
    """Replicates x batches to adjust for."""

    @property
    def exposure_range(self) -> float:
        """The difference in exposure to which `delta` refers: 1, or two standard deviations."""
        return 1.0 if self.is_binary else 2 * float(self.exposure.std())

    def get_membership(self, is_selected: NDArray[np.bool_] | bool = True) -> sparse.csr_array:
        """Return the replicates x cells matrix that sums the selected cells."""
        return build_membership(np.where(is_selected, self.replicate_index, -1), len(self.donors))

    def build_design(self, replicates: NDArray[np.intp]) -> Design:
        """Return the design of some replicates, without terms that the others imply."""
        donors, exposure = self.donors[replicates], self.exposure[replicates]
        case_count = int(exposure.sum()) if self.is_binary else len(replicates)
        control_count = len(replicates) - case_count
        terms = np.ones((len(replicates), 1))
        if (min(case_count, control_count) if self.is_binary else len(np.unique(donors)) - 1) < 2:
            return Design(terms, case_count, control_count, DesignProblem.TOO_FEW_DONORS, False)
        if _is_paired(donors, exposure, is_binary=self.is_binary):
            terms = _append_independent(terms, donors[:, None] == np.unique(donors))
        terms = _append_independent(terms, self.covariates[replicates])
        information = _compute_residual_sum_of_squares(exposure, terms)

        # The effect of a batch with one replicate is part of the variance between donors.
        fractions = self.batch_fractions[replicates]
        adjusted = _append_independent(terms, fractions[:, fractions.sum(0) >= 1.5])
        remaining = _compute_residual_sum_of_squares(exposure, adjusted)
        is_confounded = remaining * _MAX_VARIANCE_INFLATION < information
        if not is_confounded and len(replicates) - adjusted.shape[1] > 2:
            terms = adjusted
        problem = None
        if information <= 1e-8 * np.square(exposure).sum():
            problem = DesignProblem.CONFOUNDED
        elif len(replicates) <= terms.shape[1] + 1:
            problem = DesignProblem.TOO_FEW_DONORS
        matrix = np.insert(terms, EFFECT_COLUMN, exposure, axis=1)
        return Design(matrix, case_count, control_count, problem, is_confounded)


def _is_numeric(container: Container, key: str) -> bool:
    columns = find_obs_columns(container, key).values()
    return all(column.dtype.kind in "iuf" for column in columns)


def _select_contrasts(conditions: list[str], case: Any, control: Any) -> list[tuple[str, str]]:
    """Return (case, control) pairs. Conditions that are not named take the open role."""
    cases, controls = to_name_list(case), to_name_list(control)
    for name in (*cases, *controls):
        check_choice(name, conditions, description="condition")
    others = [name for name in conditions if name not in (*cases, *controls)]
    if not controls:
        normalized = {name: "".join(filter(str.isalpha, name.casefold())) for name in others}
        controls = [name for name in others if normalized[name] in _CONTROL_NAMES][:1]
        controls = controls or (others if cases else [])
    cases = cases or [name for name in others if name not in controls]
    if not (cases and controls) or set(cases) & set(controls):
        raise ValueError(
            f"Name a `case` and a different `control`, among {format_names(conditions, 12)}."
        )
    return [(first, second) for first in cases for second in controls]


def _iterate_exposures(
    container: Container, cells: pd.Index, key: str, donors: NDArray[Any], case: Any, control: Any
) -> Iterator[tuple[str, NDArray[np.float64], bool]]:
    """Yield each contrast's name, each cell's exposure or NaN, and whether it is binary."""
    column = read_obs_column(container, key, cells, allow_missing=True)
    if case is None and control is None and _is_numeric(container, key) and column.nunique() > 2:
        values = column.astype(float).mask(donors < 0)
        if np.isinf(values).any():
            raise ValueError(f"obs[{key!r}] has infinite values. Replace them with NaN.")
        pairs = pd.DataFrame({"donor": donors, "value": values}).dropna().drop_duplicates()
        if len(pairs) > len(cells) / 4:
            raise ValueError(
                f"obs[{key!r}] has {len(pairs):,} values in {len(cells):,} cells, so it describes "
                "cells. `condition_key` takes a column with one value for each sample."
            )
        if not _is_paired(*pairs.to_numpy().T, is_binary=False):
            values = values.groupby(donors).transform("mean").mask(values.isna())
        yield f"per unit of {key}", values.to_numpy(), False
        return
    conditions = read_groups(container, key, cells)
    for first, second in _select_contrasts(conditions.categories.tolist(), case, control):
        exposure = np.select([conditions == first, conditions == second], [1.0, 0.0], np.nan)
        yield f"{first} vs {second}", exposure, True


def _read_covariate(
    container: Container, key: str, cells: pd.Index, samples: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Return the standardized or one-hot terms of each sample, numbered by `samples`."""
    by_sample = read_obs_column(container, key, cells).groupby(samples)
    if (by_sample.nunique() > 1).any():
        raise ValueError(
            f"obs[{key!r}] varies among the cells of one donor and condition. Remove it from "
            "`covariate_keys`, or pass `sample_key` if it differs between a donor's samples."
        )
    if not _is_numeric(container, key):
        return pd.get_dummies(by_sample.first().astype(str), drop_first=True).to_numpy(float)
    values = by_sample.first().astype(float)
    return ((values - values.mean()) / values.std()).fillna(0).to_numpy()[:, None]


def read_comparisons(
    container: Container,
    cells: pd.Index,
    *,
    condition_key: str,
    donor_key: str,
    sample_key: str | None,
    case: Any,
    control: Any,
    covariate_keys: Keys,
    batch_index: NDArray[np.integer] | None,
) -> list[Comparison]:
    """Read the contrasts of a study from `obs`. Raise if the design allows none to be tested."""
    donors = read_groups(container, donor_key, cells).codes.astype(np.intp)
    sample_codes = read_groups(container, sample_key or donor_key, cells).codes
    batch_index = np.zeros(len(cells), int) if batch_index is None else batch_index
    comparisons, errors = [], []
    for name, exposure, is_binary in _iterate_exposures(
        container, cells, condition_key, donors, case, control
    ):
        is_used = (donors >= 0) & ~np.isnan(exposure)
        columns = {"donor": donors, "exposure": exposure, "sample": sample_codes}
        table = pd.DataFrame(columns | {"batch": batch_index})[is_used]
        by_replicate = table.groupby(["donor", "exposure"])
        replicate_index = np.full(len(cells), -1)
        replicate_index[is_used] = by_replicate.ngroup()
        replicates = by_replicate.size().index

        # A replicate's terms are the means over its samples, weighted by their numbers of cells.
        samples = table.groupby(list(table)).ngroup().to_numpy()
        weights = pd.crosstab(replicate_index[is_used], samples, normalize="index").to_numpy()
        covariates = [
            weights @ _read_covariate(container, key, cells[is_used], samples)
            for key in to_name_list(covariate_keys)
        ]
        batches = pd.get_dummies(table["batch"].groupby(samples).first()).to_numpy(float)
        comparison = Comparison(
            name,
            replicate_index,
            replicates.get_level_values("donor").to_numpy(),
            replicates.get_level_values("exposure").to_numpy(),
            is_binary,
            np.column_stack([np.empty((len(replicates), 0)), *covariates]),
            weights @ batches,
        )
        comparisons.append(comparison)
        design = comparison.build_design(np.arange(len(replicates)))
        if design.problem:
            errors.append(
                f"The comparison {name!r} has {design.case_count} and {design.control_count} "
                f"donors in obs[{donor_key!r}]. {_HINTS[design.problem]}"
            )
    if len(errors) == len(comparisons):
        raise ValueError(errors[0])
    return comparisons
