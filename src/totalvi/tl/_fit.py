"""Set up, train and embed in one call."""

from typing import Any

from mudata import MuData

from totalvi.data import Container, Keys, keys
from totalvi.data.setup import create_anndata_setup, create_mudata_setup, find_modality
from totalvi.model import TOTALVI, PreparedData, prepare_data, read_context, write_background_record
from totalvi.tl._common.options import split_kwargs
from totalvi.tl._common.writers import check_output_keys, write_latent

_BACKGROUND_ARGUMENTS = ("isotype_controls", "ambient", "background_prior")


def prepare_fit(
    mdata: Container, options: dict[str, Any], *, use_highly_variable: bool
) -> tuple[PreparedData, dict[str, Any], dict[str, Any]]:
    """Return the prepared data, and the keyword arguments of the constructor and of `train`."""
    setup_method = TOTALVI.setup_mudata if isinstance(mdata, MuData) else TOTALVI.setup_anndata
    setup_kwargs, model_kwargs, train_kwargs = split_kwargs(options, setup_method, TOTALVI.__init__)
    rna = (
        mdata.mod.get(find_modality(mdata, "rna_layer", options.get("modalities")))
        if isinstance(mdata, MuData)
        else mdata
    )
    if use_highly_variable and keys.HIGHLY_VARIABLE in getattr(rna, "var", ()):
        setup_kwargs.setdefault("gene_mask_key", keys.HIGHLY_VARIABLE)
    background_kwargs = {name: setup_kwargs.pop(name, None) for name in _BACKGROUND_ARGUMENTS}
    create_setup = create_mudata_setup if isinstance(mdata, MuData) else create_anndata_setup
    data = prepare_data(mdata, create_setup(mdata, **setup_kwargs), **background_kwargs)
    return data, model_kwargs, train_kwargs


def fit(
    mdata: Container,
    *,
    batch_key: str | None = None,
    categorical_covariate_keys: Keys = None,
    continuous_covariate_keys: Keys = None,
    sample_key: str | None = None,
    labels_key: str | None = None,
    unlabeled_category: Any = None,
    ambient: Any = None,
    use_highly_variable: bool = True,
    key_added: str = keys.LATENT,
    **options: Any,
) -> TOTALVI:
    """Fit totalVI and write the latent representation to ``mdata.obsm[key_added]``.

    Parameters
    ----------
    mdata
        A MuData with raw RNA and protein counts, or an AnnData with the proteins in `obsm`.
    batch_key
        The column of `obs` with the batch labels.
    categorical_covariate_keys, continuous_covariate_keys
        Further columns whose effect is removed from the latent space.
    sample_key
        The column of biological replicates, such as donors, for differential expression.
    labels_key, unlabeled_category
        A column of cell types to learn for `model.predict`, and its value for unlabeled cells.
    ambient
        Empty droplets, which determine each antibody's ambient level; see
        :meth:`~totalvi.TOTALVI.setup_mudata`.
    use_highly_variable
        If the RNA has ``var["highly_variable"]``, model only the genes it marks.
    key_added
        The output key in `obsm`. Excluded cells get NaN.
    **options
        Any other argument of the setup method (``rna_layer="counts"``), of
        :class:`~totalvi.TOTALVI` (``n_latent=10``) or of its `train` (``max_epochs=50``).

    Returns
    -------
    The trained model.

    Examples
    --------
    >>> cells = tv.datasets.simulate(200, 50, 8)
    >>> model = fit(cells, batch_key="batch", n_latent=10, enable_progress_bar=False)
    >>> cells.obsm["X_totalvi"].shape
    (200, 10)
    """
    options |= {
        "batch_key": batch_key,
        "categorical_covariate_keys": categorical_covariate_keys,
        "continuous_covariate_keys": continuous_covariate_keys,
        "sample_key": sample_key,
        "labels_key": labels_key,
        "unlabeled_category": unlabeled_category,
        "ambient": ambient,
    }
    data, model_kwargs, train_kwargs = prepare_fit(
        mdata, options, use_highly_variable=use_highly_variable
    )
    model = TOTALVI(data, **model_kwargs)
    check_output_keys(model.setup, [key_added], in_obsm=True)
    model.train(**train_kwargs)
    write_latent(model, mdata, key_added)
    write_background_record(model.module, mdata, model.setup, read_context(model, None).cells)
    return model
