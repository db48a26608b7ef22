"""Correlation of each protein with its encoding gene (Methods 4.9)."""

from typing import Any, Literal

import pandas as pd

from totalvi._utils.docstrings import add_shared_parameters
from totalvi.data import keys
from totalvi.data.setup import describe_antigens
from totalvi.model import TOTALVI, DataArgument, DataContext
from totalvi.tl._common.context import create_context
from totalvi.tl._common.features import compute_correlations, compute_observed_expression


def get_encoding_genes(context: DataContext) -> pd.Series:
    """Return the gene of each of the model's proteins, or ``""`` if unknown or for an isoform."""
    proteins = context.cells.schema.proteins
    return describe_antigens(context.container, context.setup, proteins, include_isoforms=False)[
        "gene"
    ]


@add_shared_parameters
def protein_gene_correlations(
    model: TOTALVI,
    mdata: DataArgument = None,
    *,
    indices: Any = None,
    correlation_type: Literal["spearman", "pearson"] = "spearman",
    **options: Any,
) -> pd.DataFrame:
    """Correlate each protein with its encoding gene, denoised and raw.

    The gene is that of ``var["gene"]``, or else the gene that
    :func:`totalvi.pp.annotate_antibodies` infers from the name. `options` are passed to
    :meth:`~totalvi.TOTALVI.get_feature_correlation_matrix`. Pearson's correlation uses
    log-transformed values by default, as the raw correlation does.

    An antibody to one isoform or allele, such as CD45RA, is not paired: the gene's counts are
    summed over all of them.

    Parameters
    ----------
    correlation_type
        ``"pearson"`` or ``"spearman"``.
    **options
        Other arguments of :meth:`~totalvi.TOTALVI.get_feature_correlation_matrix`.

    Returns
    -------
    For each protein its ``gene``, ``correlation`` and ``raw_correlation``. They are NaN if the gene
    is unknown or not among the model's.

    Examples
    --------
    >>> pairs = protein_gene_correlations(model, correlation_type="pearson")
    """
    context = create_context(model, mdata, "protein_gene_correlations")
    genes = get_encoding_genes(context)
    paired_genes = genes[genes.isin(model.schema.genes)]
    if paired_genes.empty:
        raise ValueError(
            "No protein's gene is among the model's genes. Set the genes in the proteins' "
            f"var[{keys.ENCODING_GENE!r}], as named in the RNA, and keep them when selecting genes."
        )
    pairs = list(zip(paired_genes.index + keys.PROTEIN_SUFFIX, paired_genes, strict=True))
    features = model.schema.features.loc[list({label for pair in pairs for label in pair})]
    options = {"log_transform": True, "correlation_type": correlation_type} | options
    matrix = compute_correlations(model, context, features, indices=indices, **options)
    cells = context.cells
    counts = compute_observed_expression(cells.subset(context.select_rows(indices)), features)
    columns = {
        "correlation": [matrix.loc[pair] for pair in pairs],
        "raw_correlation": [counts[list(pair)].corr(correlation_type).iloc[0, 1] for pair in pairs],
    }
    return genes.to_frame(keys.ENCODING_GENE).join(pd.DataFrame(columns, paired_genes.index))
