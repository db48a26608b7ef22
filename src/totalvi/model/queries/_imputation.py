"""`TOTALVI.get_imputed_proteins`."""

import logging
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.names import check_choice, format_names
from totalvi.model._base import ModelBase
from totalvi.model._context import DataArgument
from totalvi.model.queries._imputation_sampler import impute_proteins

logger = logging.getLogger(__name__)


class Imputation(NamedTuple):
    """Tables of cells x proteins."""

    values: pd.DataFrame
    """The expected counts."""
    mask: pd.DataFrame
    """True where the protein was not measured."""
    lower: pd.DataFrame
    """With `upper`, the closed interval for unmeasured entries. NaN for measured ones."""
    upper: pd.DataFrame


class ImputationMixin(ModelBase):
    """Imputation. `adata` and `indices` are as in :class:`ExpressionMixin`."""

    @add_shared_parameters
    def get_imputed_proteins(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        *,
        include_background: bool = True,
        interval: float | None = 0.9,
        average: Literal["log", "counts"] = "log",
        transform_batch: Any = None,
    ) -> Imputation:
        """Return the expected count of every protein in every cell, measured or not.

        A protein is decoded in the cell's own batch if that measured it. Otherwise it is averaged
        over the batches that did, and rescaled to the cell's batch by the proteins that they share.
        If they share none it stays on their count scale, and the interval includes the uncertainty
        of the scale. :attr:`imputation_quality` estimates each protein's accuracy.

        Parameters
        ----------
        include_background
            If false, return the level without antibody background, and an interval for that level.
        interval
            The target coverage of the intervals, as a fraction from 0.1 to 0.99, or `None`.
        average
            How to average over the cell's latent state, the batch, and whether the protein is
            foreground. ``"log"`` averages log(1 + expected count). ``"counts"`` is the paper's
            Equation 17, which preserves the mean over cells, but does not distinguish a low
            probability of a high count from a low count.
        transform_batch
            Decode all cells in this batch, or in these, to put them on one scale.

        Returns
        -------
        The expected counts and their intervals, as cells x proteins.

        Examples
        --------
        >>> values, mask, lower, upper = model.get_imputed_proteins(interval=0.8)
        """
        check_choice(average, ["log", "counts"], description="`average`")
        if interval is not None and not 0.1 <= interval <= 0.99:
            raise ValueError(f"`interval` must be in [0.1, 0.99] or None, got {interval}.")
        batches = [batch for batch in self._get_batch_indices(transform_batch) if batch is not None]
        posterior = self._create_posterior(adata, indices, None)
        imputed = impute_proteins(
            posterior,
            batches,
            include_background=include_background,
            average=average,
            interval=interval,
        )
        has_nan = np.isnan(imputed.value).any(0)
        if has_nan.any():
            logger.warning(
                "Proteins %s are NaN because %s measured them.",
                format_names(np.array(self.schema.proteins)[has_nan]),
                "no batch in `transform_batch`" if batches else "no batch",
            )
        mask = ~posterior.data.arrays.measured[posterior.rows]
        return Imputation(
            *(
                pd.DataFrame(table, index=posterior.names, columns=self.schema.proteins, copy=False)
                for table in (imputed.value, mask, imputed.lower, imputed.upper)
            )
        )
