"""Prediction of cell types, and the addition of labels to a fitted model."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from totalvi._utils.names import to_name_list
from totalvi.data.dataset import read_label_index
from totalvi.model._base import ModelBase
from totalvi.model._classifier_fit import calibrate_classifier, fit_classifier
from totalvi.model._context import DataArgument
from totalvi.model._prototypes import score_novelty
from totalvi.model.posterior._samples import PosteriorSamples
from totalvi.model.scvi_interface._arguments import accept_scvi_arguments
from totalvi.module import Classifier


class LabelMixin(ModelBase):
    """`predict`, `get_novelty` and `add_labels`."""

    @accept_scvi_arguments
    def predict(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        *,
        soft: bool = False,
        batch_size: int | None = None,
    ) -> NDArray[np.str_] | pd.DataFrame:
        """Predict each cell's label, among those that the model was trained with.

        :func:`totalvi.tl.map_query` also recognizes types that are not among them.

        Parameters
        ----------
        adata, indices
            The cells. By default all of the model's own.
        soft
            Return probabilities, which are calibrated on the fit's validation cells.
        batch_size
            The maximum number of cells to encode at once.

        Returns
        -------
        An array of labels, or with `soft` a table of cells x labels.

        Examples
        --------
        >>> options = {"max_epochs": 3, "enable_progress_bar": False}
        >>> labeled = tv.tl.fit(mdata.copy(), labels_key="cell_type", **options)
        >>> labeled.predict(soft=True).shape
        (300, 3)
        """
        if (classifier := self.module.classifier) is None:
            raise ValueError(
                "The model has no labels. Set up with `labels_key`, or call `model.add_labels`."
            )

        def classify(samples: PosteriorSamples) -> list[Tensor]:
            logits = classifier(samples.encoded.latent.mean) / classifier.temperature
            return [logits.softmax(-1).expand(len(samples.z), -1, -1)]

        posterior = self._create_posterior(adata, indices, batch_size)
        (probabilities,) = posterior.compute_mean(classify, 2, widest_head="latent")
        if soft:
            return pd.DataFrame(probabilities, posterior.names, self.schema.labels)
        return np.array(self.schema.labels)[probabilities.argmax(1)]

    def get_novelty(self, adata: DataArgument = None) -> pd.Series:
        """Score how far each cell lies from the cell states of the reference.

        The evidence is the protein counts and the latent position of the cell's neighborhood. The
        scale is set by the cells that are passed, most of which are assumed to be of known types.

        Parameters
        ----------
        adata
            The cells. By default the model's own.

        Returns
        -------
        A score for each cell; above 1, its type is unknown. It is NaN if the reference had fewer
        than 200 cells, or was saved before version 0.4 and is loaded without its data.

        Examples
        --------
        >>> bool(model.get_novelty().median() < 1)
        True
        """
        self._check_is_trained()
        cells, prototypes = self._create_context(adata).cells, self._get_prototypes()
        scores = np.nan if prototypes is None else score_novelty(self.module, cells, prototypes)
        return pd.Series(scores, cells.names)

    def add_labels(self, labels_key: str, unlabeled_category: Any = None) -> None:
        """Fit a classifier to labels of the model's own cells, replacing any earlier one.

        It takes about a second, and leaves the latent space unchanged. A later :meth:`train`
        continues with the labels in the objective.

        Parameters
        ----------
        labels_key, unlabeled_category
            As in :meth:`setup_mudata`.

        Examples
        --------
        >>> fitted = tv.tl.fit(mdata.copy(), max_epochs=3, enable_progress_bar=False)
        >>> fitted.add_labels("cell_type")
        >>> fitted.predict().shape
        (300,)
        """
        self._check_is_trained()
        cells, module = self._get_cells(), self.module
        setup = replace(
            self.setup, labels_key=labels_key, unlabeled_categories=to_name_list(unlabeled_category)
        )
        labels, label_index = read_label_index(self._container, setup, cells.names, None)
        if not labels:
            raise ValueError(f"obs[{labels_key!r}] has no labeled cell.")
        schema = replace(self.schema, labels=labels)
        cells = replace(cells, schema=schema, arrays=cells.arrays._replace(label_index=label_index))
        rows = np.random.default_rng(self.seed).permutation(cells.select(cells.names.sort_values()))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.seed)
            module.classifier = Classifier(module.config.n_latent, len(labels)).to(module.device)
        module.dimensions = replace(module.dimensions, n_labels=len(labels))
        self._store_data(schema, setup, self._container, cells)
        # Every tenth cell of each label is held out, for the calibration.
        is_held_out = pd.Series(rows).groupby(label_index[rows]).cumcount().to_numpy() % 10 == 9
        fit_classifier(module, cells, rows[~is_held_out], self.seed)
        calibrate_classifier(module, cells, rows[is_held_out])
