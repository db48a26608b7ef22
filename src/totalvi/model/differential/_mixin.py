"""The method for differential expression."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.names import check_choice, format_names, to_name_list
from totalvi.model._base import ModelBase, resolve_seed
from totalvi.model._context import DataArgument
from totalvi.model.differential._group_test import compare_groups
from totalvi.model.differential._groups import resolve_groups
from totalvi.model.differential._pair_test import PairTest
from totalvi.model.differential._plan import MIN_GROUP_CELLS, ComparisonPlan, Targets
from totalvi.model.differential._results import Note, format_notes, has_note
from totalvi.model.differential._sample_detection import assign_samples
from totalvi.model.differential._separate_batches import TestResult, add_measured_difference
from totalvi.model.differential._table import (
    add_significance_columns,
    build_modality_table,
    summarize_raw_counts,
)
from totalvi.model.posterior._sampler import Posterior, check_sample_count
from totalvi.model.scvi_interface._arguments import accept_scvi_arguments

logger = logging.getLogger(__name__)

_MODALITIES = ["rna", "protein"]
_SCVI_PSEUDOCOUNT = 1e-5


def _check_numeric_arguments(
    delta: float, prior_count: float, pseudocount: float, **probabilities: float
) -> None:
    for name, value in {"delta": delta, "pseudocounts": pseudocount}.items():
        if value is None or not 0 <= value < np.inf:
            raise ValueError(f"`{name}` must be finite and non-negative, got {value}.")
    if not 0 < prior_count < np.inf:
        raise ValueError(f"`protein_prior_count` must be finite and positive, got {prior_count}.")
    for name, value in probabilities.items():
        if not 0 < value < 1:
            raise ValueError(f"`{name}` must be in (0, 1), got {value}.")


def _log_note_warnings(table: pd.DataFrame) -> None:
    messages = {
        Note.DIFFERENT_BATCHES: "no batch contains both groups, so a difference may be a batch "
        "effect. For conditions, use `totalvi.tl.compare_conditions`",
        Note.NO_REPLICATES: "a group is one sample, so the variation between samples is assumed",
        Note.FEW_CELLS: f"a group has fewer than {MIN_GROUP_CELLS} cells",
    }
    for note, message in messages.items():
        comparisons = table["comparison"][has_note(table["note"].to_numpy(), note)].unique()
        if len(comparisons):
            logger.warning("In %s, %s. See the column 'note'.", format_names(comparisons), message)


class DifferentialMixin(ModelBase):
    """Differential expression of genes and proteins."""

    def _resolve_target_batches(
        self, transform_batch: Any, batchid1: Any, batchid2: Any, *, batch_correction: bool
    ) -> Targets | None:
        for name, value in {"batchid1": batchid1, "batchid2": batchid2}.items():
            if transform_batch is not None and value is not None:
                raise ValueError(
                    "Pass either `transform_batch`, or `batchid1` and `batchid2`; got "
                    f"`transform_batch={transform_batch!r}` and `{name}={value!r}`."
                )
        if (batchid1 is None) != (batchid2 is None):
            raise ValueError(
                "Pass both `batchid1` and `batchid2`, or `transform_batch`; got "
                f"`batchid1={batchid1!r}` and `batchid2={batchid2!r}`."
            )
        if batchid1 is not None:
            return self._get_batch_indices(batchid1, "batchid1"), self._get_batch_indices(
                batchid2, "batchid2"
            )
        if transform_batch is None and batch_correction:
            return None
        batches = self._get_batch_indices(transform_batch)
        return batches, batches

    @accept_scvi_arguments
    @add_shared_parameters
    def differential_expression(
        self,
        adata: DataArgument = None,
        groupby: str | pd.Series | None = None,
        group1: Any = None,
        group2: Any = None,
        *,
        idx1: Any = None,
        idx2: Any = None,
        subset_idx: Any = None,
        sample_key: str | Literal[False] | None = None,
        mode: Literal["groups", "paper", "change", "vanilla"] = "groups",
        delta: float = 0.2,
        fdr_target: float = 0.05,
        interval: float = 0.95,
        use_field: Any = None,
        protein_prior_count: float = 0.5,
        include_protein_background: bool = False,
        transform_batch: Any = None,
        batch_correction: bool = True,
        batchid1: Any = None,
        batchid2: Any = None,
        test_mode: Literal["two", "three"] | None = None,
        pseudocounts: float | None = None,
        sample_protein_mixing: bool | None = None,
        scale_protein: bool = False,
        n_samples_overall: int = 5_000,
        all_stats: bool = True,
        batch_size: int | None = None,
        silent: bool = True,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """Test every gene and protein for a difference between groups of cells.

        For conditions within each cell type, with covariates, use
        :func:`totalvi.tl.compare_conditions`.

        Parameters
        ----------
        adata
            The cells and their labels. By default the object that the model was created with.
        groupby
            A column of `obs`, or a Series of labels by cell. Cells without a label are excluded.
        group1
            The groups to test, each separately. By default all.
        group2
            The group to test against, or several to pool. By default the rest.
        idx1, idx2
            Instead of `groupby`, two sets of cells: as indices, masks, names, or conditions such
            as ``"cell_type == 'B'"``. `idx2` is by default the rest.
        subset_idx
            Restrict both groups to these cells.
        sample_key
            The column of biological replicates, whose variation the default test then includes. By
            default that of the set-up; without one, any column of `obs` or the batch in which the
            groups are different samples. `False` treats cells as replicates.
        mode
            ``"groups"`` tests whether the groups' means differ by more than `delta`. The other
            modes compare random pairs of cells, so their power does not increase with the number of
            cells: ``"paper"`` is Equations 18-25, and ``"change"`` and ``"vanilla"`` are
            scvi-tools' rules.
        delta
            The threshold δ on the absolute log2 fold change.
        fdr_target
            The false discovery rate of each comparison's calls.
        interval
            The probability between ``lfc_lower`` and ``lfc_upper``.
        use_field
            ``"rna"``, ``"protein"``, or by default both.
        protein_prior_count
            Added to protein levels before they are compared, ε.
        include_protein_background
            Keep the background, as in the paper's totalVI-wBG.
        transform_batch
            Decode all cells in these batches, which imputes the proteins that a cell lacks
            (Methods 4.12). By default groups are compared in the batches that contain both.
        batch_correction
            If false, pool the cells of all batches as they were measured.
        batchid1, batchid2
            As `transform_batch`, for each group.
        test_mode, pseudocounts, sample_protein_mixing, scale_protein, n_samples_overall
            For pairs of cells, as in scvi-tools. `n_samples_overall` is the number of pairs.
        all_stats
            Add the raw means and detection rates.

        Returns
        -------
        A row for each comparison and feature, with the strongest evidence first. In the index,
        proteins end in ``"_protein"``. ``is_de`` is the call, ``bayes_factor`` the natural log of
        the odds ``proba_de``, and ``lfc_median`` the log2 fold change of the first group over the
        second. ``note`` lists the conditions that make a row less reliable.

        Examples
        --------
        >>> de = model.differential_expression(groupby="cell_type", group1="type1", group2="type2")
        >>> de["comparison"].unique().tolist()
        ['type1 vs type2']
        """
        check_choice(mode, ["groups", "paper", "change", "vanilla"], description="`mode`")
        check_choice(test_mode or "two", ["two", "three"], description="`test_mode`")
        pair_options = {
            "test_mode": test_mode,
            "pseudocounts": pseudocounts,
            "scale_protein": scale_protein,
        }
        if mode != "groups" and sample_key:
            raise ValueError(f"`sample_key` requires `mode='groups'`, got `mode={mode!r}`.")
        for name, value in pair_options.items():
            if mode == "groups" and value:
                raise ValueError(
                    f"`{name}={value!r}` applies only to tests between pairs of cells, not to "
                    "`mode='groups'`. Omit it, or pass `mode='change'`."
                )
        fields = to_name_list(use_field) or _MODALITIES
        if not self.schema.genes and not use_field:
            fields = ["protein"]
        for field in fields:
            check_choice(field, _MODALITIES[not self.schema.genes :], description="`use_field`")
        if pseudocounts is None:
            pseudocounts = _SCVI_PSEUDOCOUNT if mode == "change" else 0
        _check_numeric_arguments(
            delta, protein_prior_count, pseudocounts, fdr_target=fdr_target, interval=interval
        )
        check_sample_count(n_samples_overall, argument="n_samples_overall")
        targets = self._resolve_target_batches(
            transform_batch, batchid1, batchid2, batch_correction=batch_correction
        )
        self._check_is_trained()
        context = self._create_context(adata)
        cells = context.cells
        idx1, idx2, subset_idx = map(context.resolve_split_indices, (idx1, idx2, subset_idx))
        groups = resolve_groups(
            context.container,
            cells,
            groupby=groupby,
            group1=group1,
            group2=group2,
            idx1=idx1,
            idx2=idx2,
            subset_idx=subset_idx,
        )
        if mode == "groups":
            groups = assign_samples(context, groups, sample_key)
        posterior = Posterior(self.module, cells, groups.rows, batch_size, resolve_seed(seed))
        test_options: dict[str, Any] = {"delta": delta, "interval": interval}
        test_options |= {"prior_count": protein_prior_count}
        test_options |= {"with_background": include_protein_background}
        pair_test = PairTest(
            rule=mode
            if mode == "vanilla"
            else test_mode or ("two" if mode == "paper" else "three"),
            n_pairs=n_samples_overall,
            pseudocount=pseudocounts,
            sample_mixing=mode == "paper"
            if sample_protein_mixing is None
            else sample_protein_mixing,
            scale_protein=scale_protein,
            **test_options,
        )

        tables = []
        for modality in filter(fields.__contains__, _MODALITIES):
            plan = ComparisonPlan(posterior, groups, modality == "protein", targets)
            raw_counts = summarize_raw_counts(plan)
            keeps_background: NDArray[np.bool_] | bool = False
            if mode == "groups":
                test: Callable[..., TestResult] = partial(compare_groups, **test_options)
                measured_fraction = raw_counts.measured_fraction.min(0)
                results, keeps_background = result = test(
                    plan, imputed_fraction=1 - measured_fraction
                )
                add_measured_difference(plan, result, test, measured_fraction > 0)
            else:
                results = plan.run_test(pair_test)
            tables.append(
                build_modality_table(
                    plan,
                    results,
                    raw_counts,
                    keeps_background=keeps_background,
                    all_cells_decoded=mode != "groups",
                    all_stats=all_stats,
                )
            )
        table = add_significance_columns(pd.concat(tables), mode=mode, fdr_target=fdr_target)
        _log_note_warnings(table)
        table["note"] = format_notes(table["note"].to_numpy())
        return table
