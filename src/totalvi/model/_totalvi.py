"""The model class."""

from dataclasses import replace
from typing import Any, Literal

import pandas as pd
import torch

from totalvi._utils.names import check_choice
from totalvi.data import Container, read_cells
from totalvi.data.dataset import log_zero_filled
from totalvi.model._base import resolve_seed
from totalvi.model._initialization import check_config, create_module
from totalvi.model._labels import LabelMixin
from totalvi.model._mapping import MappingMixin
from totalvi.model._prepared_data import PreparedData
from totalvi.model._registry import get_setup
from totalvi.model._setup import SetupMixin
from totalvi.model._state import ModelState
from totalvi.model._training import TrainingMixin
from totalvi.model.differential import DifferentialMixin
from totalvi.model.persistence._saving import SavingMixin
from totalvi.model.queries._abundance import AbundanceMixin
from totalvi.model.queries._archetypes import ArchetypeMixin
from totalvi.model.queries._checks import PredictiveCheckMixin
from totalvi.model.queries._correlation import CorrelationMixin
from totalvi.model.queries._expression import ExpressionMixin
from totalvi.model.queries._imputation import ImputationMixin
from totalvi.model.queries._imputation_quality import create_empty_quality_table
from totalvi.model.queries._latent import LatentMixin
from totalvi.model.queries._predictive import PredictiveMixin
from totalvi.model.queries._scores import ScoreMixin
from totalvi.model.scvi_interface._arguments import accept_scvi_arguments, create_unsupported_method
from totalvi.model.scvi_interface._criticism import support_criticism
from totalvi.model.scvi_interface._padding import PaddingMixin
from totalvi.module import RECIPES, ModuleConfig

_SMALL_DATA_CELL_COUNT = 2_500


class TOTALVI(
    SetupMixin,
    TrainingMixin,
    SavingMixin,
    MappingMixin,
    LabelMixin,
    LatentMixin,
    AbundanceMixin,
    ExpressionMixin,
    DifferentialMixin,
    CorrelationMixin,
    ArchetypeMixin,
    PredictiveMixin,
    PredictiveCheckMixin,
    ImputationMixin,
    ScoreMixin,
    PaddingMixin,
):
    """Total variational inference for CITE-seq (Gayoso, Steier et al., 2021).

    Parameters
    ----------
    adata
        An object registered with :meth:`setup_mudata` or :meth:`setup_anndata`.
    n_latent
        The number of dimensions of z.
    gene_dispersion, protein_dispersion
        One dispersion for each feature, or one for each feature in each batch.
    gene_likelihood
        Only the negative binomial.
    latent_distribution
        ``"ln"``, the logistic normal, puts z on the simplex.
    use_observed_lib_size
        Use each cell's total count as its library size, rather than inferring it.
    override_missing_proteins
        Treat a protein that is zero in a whole batch as measured there, even if that is improbable.
    recipe
        ``"paper"`` selects the networks and the training schedule of the paper's Appendix C.
    n_hidden
        The width of the hidden layers: 128, or 256 in the paper's recipe.
    n_layers_decoder
        The number of hidden layers in each decoder.
    dropout_rate
        Dropout after the hidden layers: 0.1 below 2,500 cells and 0 otherwise, or 0.2 in the
        paper's recipe.
    seed
        The seed of initialization and training. By default `scvi.settings.seed`, or 0 if unset.

    Examples
    --------
    >>> import totalvi as tv
    >>> mdata = tv.datasets.simulate(200, 50, 8)
    >>> tv.TOTALVI.setup_mudata(mdata, batch_key="batch")
    >>> model = tv.TOTALVI(mdata)
    >>> model.train(max_epochs=5, enable_progress_bar=False)
    >>> model.get_latent_representation().shape
    (200, 20)
    """

    posterior_predictive_sample = support_criticism(PredictiveMixin.posterior_predictive_sample)
    convert_legacy_save = create_unsupported_method(
        "Models saved by scvi-tools cannot be loaded. Fit a new model."
    )
    setup_annbatch = create_unsupported_method(
        "Open the file with `totalvi.io.read(path, backed=True)`."
    )

    @accept_scvi_arguments
    def __init__(
        self,
        adata: Container | PreparedData,
        n_latent: int = 20,
        *,
        gene_dispersion: Literal["gene", "gene-batch"] = "gene",
        protein_dispersion: Literal["protein", "protein-batch"] = "protein",
        gene_likelihood: Literal["nb"] = "nb",
        latent_distribution: Literal["ln", "normal"] = "ln",
        use_observed_lib_size: bool = False,
        override_missing_proteins: bool = False,
        recipe: Literal["fast", "paper"] = "fast",
        n_hidden: int | None = None,
        n_layers_decoder: int = 1,
        dropout_rate: float | None = None,
        seed: int | None = None,
    ) -> None:
        check_choice(gene_likelihood, ["nb"], description="`gene_likelihood`")
        container = adata.container if isinstance(adata, PreparedData) else adata
        setup = replace(get_setup(container), zeros_are_counts=bool(override_missing_proteins))
        if isinstance(adata, PreparedData) and adata.setup == setup:
            cells = adata.cells
        else:
            cells = read_cells(container, setup)
        check_choice(recipe, RECIPES, description="`recipe`")
        defaults = RECIPES[recipe]
        if dropout_rate is None:
            is_small = len(cells) < _SMALL_DATA_CELL_COUNT
            dropout_rate = defaults.small_data_dropout_rate if is_small else defaults.dropout_rate
        config = ModuleConfig(
            n_latent=int(n_latent),
            gene_dispersion=gene_dispersion,
            protein_dispersion=protein_dispersion,
            latent_distribution=latent_distribution,
            use_observed_lib_size=bool(use_observed_lib_size),
            recipe=recipe,
            n_hidden=int(defaults.hidden_size if n_hidden is None else n_hidden),
            dropout_rate=float(dropout_rate),
            n_layers_decoder=int(n_layers_decoder),
            masks_proteins=defaults.masks_proteins,
            shares_background=defaults.shares_background,
        )
        check_config(config)
        for name in ("ambient", "background_prior"):
            if getattr(setup, name) and not config.shares_background:
                raise ValueError(
                    f"`recipe={recipe!r}` does not support `{name}`. Set up without `{name}`, or "
                    "use the default recipe."
                )
        schema = cells.schema
        if config.masks_proteins:
            schema = replace(schema, required_proteins=[[]] * len(schema.batches))
        cells, seed = replace(cells, schema=schema), resolve_seed(seed)
        log_zero_filled(schema, schema.zero_filled)
        state = ModelState(
            module=create_module(config, setup, cells, seed),
            schema=schema,
            setup=setup,
            seed=seed,
            imputation_quality=create_empty_quality_table(schema.proteins),
        )
        self._initialize(state, container, cells)

    @property
    def background_knowledge(self) -> pd.DataFrame:
        """For each protein, whether the fit used it as a ``control``, and had a ``level`` for it.

        A level comes from `ambient` or `background_prior`.
        """
        table = pd.DataFrame(False, self.schema.proteins, ["control", "level"])
        if (shared_background := self.module.protein_decoder.shared) is not None:
            table[:] = (
                torch.stack([shared_background.is_control, shared_background.is_level_known], 1)
                .cpu()
                .numpy()
            )
        return table

    def get_background_table(self) -> pd.DataFrame:
        """Return the background of each protein in each batch that measured it.

        Returns
        -------
        A row for each ``protein`` and ``batch``. ``background`` is the expected count of a negative
        cell of median nonspecific binding, and ``threshold`` the expected count above which such a
        cell is foreground. ``is_undetermined`` is true where no negative cells, empty droplets or
        prior determined the background, so that the signal was kept.

        Examples
        --------
        >>> list(model.get_background_table())
        ['protein', 'batch', 'background', 'threshold', 'is_undetermined']
        """
        if (calibration := self.module.protein_decoder.calibration) is None:
            raise ValueError(
                "This model has no background table: it is untrained, has `recipe='paper'`, or "
                "was saved by a version before 0.4. Fit a model with the default recipe."
            )
        columns = {
            "background": calibration.log_level.exp(),
            "threshold": calibration.log_threshold.exp(),
            "is_undetermined": calibration.is_undetermined,
        }
        levels = {"protein": self.schema.proteins, "batch": self.schema.batches}
        table = pd.DataFrame(
            {name: tensor.T.cpu().numpy().ravel() for name, tensor in columns.items()},
            pd.MultiIndex.from_product(levels.values(), names=list(levels)),
        )
        return table[self.module.panels.T.cpu().numpy().ravel()].reset_index()

    @property
    def obs_names(self) -> pd.Index:
        """The model's own cells, in the order of the rows of its results."""
        return self._get_cells().names

    @property
    def is_rna_imputed(self) -> pd.Series:
        """Whether each of the model's own cells has no RNA, so that its genes are imputed."""
        cells = self._get_cells()
        return pd.Series(~cells.has_rna, cells.names)

    @property
    def batch_names(self) -> pd.Series:
        """The batch of each of the model's own cells, by its name in the model."""
        cells = self._get_cells()
        names = pd.Index(self.schema.batches + cells.unknown_levels[0][1])
        return pd.Series(pd.Categorical.from_codes(cells.arrays.batch_index, names), cells.names)

    def get_var_names(self, *_: Any, **__: Any) -> pd.Index:
        """Return the modeled genes. `schema` also has the proteins and the batches."""
        return pd.Index(self.schema.genes)

    def __repr__(self) -> str:
        dimensions, config = self.module.dimensions, self.module.config
        status = "trained" if self.is_trained else "not trained"
        if self.stopped_early:
            status = "stopped early"
        return (
            f"TOTALVI({dimensions.n_genes} genes, {dimensions.n_proteins} proteins, "
            f"{dimensions.n_batches} batches, n_latent={config.n_latent}, "
            f"latent_distribution={config.latent_distribution!r}, "
            f"recipe={config.recipe!r}; {status})"
        )
