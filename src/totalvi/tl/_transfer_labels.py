"""Label a query's cells from their neighbors in a reference."""

import logging
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from numpy.typing import NDArray

from totalvi._utils.names import to_name_list
from totalvi._utils.neighbors import find_nearest_neighbors
from totalvi.data import Container, keys
from totalvi.data.dataset import drop_unlabeled
from totalvi.data.setup import read_obs_column
from totalvi.model import TOTALVI
from totalvi.tl._common.latent_space import compute_latent_space_id, find_latent_space_ids

logger = logging.getLogger(__name__)

_NOVELTY_NEIGHBORS = 15
_MIN_SPACING = 0.5  # As a fraction of the root mean square distance from the center.
_THRESHOLD_MARGIN, _THRESHOLD_RANGE = 0.27, (0.55, 1.0)


def _read_latent(container: Container, use_rep: str, argument: str) -> pd.DataFrame:
    """Return the rows of ``obsm[use_rep]`` that have no NaN."""
    if not isinstance(container, AnnData | MuData):
        raise TypeError(
            f"`{argument}` must be an AnnData or a MuData, got {type(container).__name__}."
        )
    if use_rep not in container.obsm:
        function = "fit" if argument == "reference" else "map_query"
        raise ValueError(
            f"`{argument}` has no obsm[{use_rep!r}]. Call `totalvi.tl.{function}` first."
        )
    if not container.obs_names.is_unique:
        raise ValueError(
            f"`{argument}` has duplicate `obs_names`. Call its `obs_names_make_unique()`."
        )
    values = np.asarray(container.obsm[use_rep], np.float64)
    return pd.DataFrame(values, index=container.obs_names.astype(str)).dropna()


def _compute_novelty(
    reference: NDArray[np.float64], query: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the distance of each query cell's neighborhood from the reference.

    A cell's offset from the mean of its nearest reference cells is noise if the reference has its
    type, and cancels among neighboring query cells. The residual is divided by the local neighbor
    distance of the reference, so a type is not novel merely because it is more abundant in the
    query.
    """
    if all(
        (latent > 0).all() and np.allclose(latent.sum(1), 1, 0, 1e-3)
        for latent in (reference, query)
    ):
        # Reference types lie near faces of the simplex; a novel type differs in the small entries.
        reference, query = np.log(reference), np.log(query)
    _, reference_neighbors = find_nearest_neighbors(reference, query, _NOVELTY_NEIGHBORS)
    used_rows = np.unique(reference_neighbors)
    spacing = np.zeros(len(reference))
    neighbor_distances, _ = find_nearest_neighbors(
        reference, reference[used_rows], _NOVELTY_NEIGHBORS + 1
    )
    spacing[used_rows] = neighbor_distances[:, 1:].mean(1)
    offset = query - sum(reference[column] for column in reference_neighbors.T) / _NOVELTY_NEIGHBORS

    # A denser query needs more cells to span the same region.
    n_query_neighbors = min(
        len(query), int(_NOVELTY_NEIGHBORS * np.clip(len(query) / len(reference), 1, 4))
    )
    _, query_neighbors = find_nearest_neighbors(query, query, n_query_neighbors)
    distance = np.linalg.norm(sum(offset[column] for column in query_neighbors.T), axis=1)
    # In very compact clusters, a small batch effect would be many times the spacing.
    min_spacing = _MIN_SPACING * np.sqrt(reference.var(0).sum())
    return (
        distance
        / n_query_neighbors
        / spacing[reference_neighbors].mean(1)[query_neighbors].mean(1).clip(min_spacing)
    )


def _compute_majority_vote(codes: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return the most frequent code of each row and its fraction; the nearer neighbor wins ties."""
    votes = sum(codes == column[:, None] for column in codes.T)
    majority_index = np.argmax(votes, axis=1)
    return codes[np.arange(len(codes)), majority_index], np.max(votes, axis=1) / codes.shape[1]


def transfer_labels(
    reference: Container | TOTALVI,
    query: Container,
    label_key: str,
    *,
    use_rep: str = keys.LATENT,
    n_neighbors: int = 15,
    max_novelty: float | None = None,
    unlabeled_category: Any = None,
    key_added: str | None = None,
    inplace: bool = True,
) -> pd.DataFrame | None:
    """Assign each query cell the majority label of its nearest reference cells, or ``"unknown"``.

    Three columns are written to ``query.obs``; cells without a latent representation get NaN in
    each:

    - ``"{label_key}_predicted"``: the label, or ``"unknown"`` above `max_novelty`.
    - ``"{label_key}_predicted_confidence"``: the label's fraction of the votes, or 0 if unknown.
    - ``"{label_key}_predicted_novelty"``: the distance of the cell's neighborhood from the
      reference, in units of the distance between neighboring reference cells.

    Parameters
    ----------
    reference
        Labeled cells with their latent representation, or the model that was fitted to them.
        Unlabeled cells are not used.
    query
        Cells in the same latent space, as after :func:`map_query`. Embeddings that :func:`fit` or
        :func:`map_query` wrote from unrelated models are rejected.
    label_key
        The reference's column of labels, in any of its `obs` tables.
    use_rep
        The entry of `obsm` with the latent representation.
    n_neighbors
        The number of reference cells that vote. They are approximate if both sides have over
        25,000 cells.
    max_novelty
        By default the lower quartile of the query's novelty plus 0.27, clipped to [0.55, 1].
        Cells that :func:`map_query` scored as novel are then unknown too.
        ``float("inf")`` labels every cell.
    unlabeled_category
        The labels that, like NaN, denote an unlabeled cell. By default ``"unknown"``,
        ``"unassigned"``, ``"NA"`` and similar placeholders, in any letter case.
    key_added
        The key to use instead of ``"{label_key}_predicted"``.
    inplace
        If false, return the three columns and write nothing.

    Returns
    -------
    `None`, or with `inplace=False` the three columns as a table.

    Examples
    --------
    >>> reference, query = mdata[:200].copy(), mdata[200:].copy()
    >>> transfer_labels(reference, query, "cell_type")
    >>> "cell_type_predicted" in query.obs
    True
    """
    if isinstance(reference, TOTALVI):
        if reference.adata is None or reference.module.is_query:
            raise ValueError(
                "`reference` is a model without the reference cells. Pass the reference's AnnData "
                "or MuData instead."
            )
        reference_latent = pd.DataFrame(
            reference.get_latent_representation(), index=reference.obs_names
        )
        space_ids = {compute_latent_space_id(reference)}
        reference = reference.adata
    else:
        reference_latent = _read_latent(reference, use_rep, "reference")
        space_ids = find_latent_space_ids(reference, reference_latent)
    query_latent = _read_latent(query, use_rep, "query")
    if len(space_ids | find_latent_space_ids(query, query_latent)) > 1:
        raise ValueError(
            f"The reference's latent representation and the query's obsm[{use_rep!r}] come from "
            "different models, so their distances are meaningless. Call "
            "`totalvi.tl.map_query(reference_model, query)`. If the reference model was trained "
            "again after `totalvi.tl.fit`, pass that model as `reference`."
        )
    labels = read_obs_column(reference, label_key, reference_latent.index, allow_missing=True)
    labels = drop_unlabeled(
        labels, None if unlabeled_category is None else to_name_list(unlabeled_category)
    )
    if n_neighbors < 1:
        raise ValueError(f"`n_neighbors` must be at least 1, got {n_neighbors}.")
    min_reference_cells = max(n_neighbors, _NOVELTY_NEIGHBORS + 1)
    if len(labels) < min_reference_cells:
        raise ValueError(
            f"`reference` must have at least {min_reference_cells} labeled cells, "
            f"got {len(labels):,}."
        )
    if query_latent.empty:
        raise ValueError(f"`query` has no cell with a latent representation in obsm[{use_rep!r}].")
    if reference_latent.shape[1] != query_latent.shape[1]:
        raise ValueError(
            f"`reference` has {reference_latent.shape[1]} latent dimensions, but `query` has "
            f"{query_latent.shape[1]}. Map the query onto this reference with "
            "`totalvi.tl.map_query`."
        )
    labeled_latent = reference_latent.loc[labels.index].to_numpy(np.float64)
    codes, categories = pd.factorize(labels, sort=True)
    predicted_codes, confidence = _compute_majority_vote(
        codes[find_nearest_neighbors(labeled_latent, query_latent.to_numpy(), n_neighbors)[1]]
    )
    novelty = _compute_novelty(labeled_latent, query_latent.to_numpy())
    has_novel_proteins = np.zeros(len(novelty), bool)
    if max_novelty is None:
        max_novelty = float(
            np.clip(np.quantile(novelty, 0.25) + _THRESHOLD_MARGIN, *_THRESHOLD_RANGE)
        )
        if keys.NOVELTY in query.obs:
            has_novel_proteins = (
                query.obs[keys.NOVELTY].rename(index=str)[query_latent.index] > 1
            ).to_numpy()
    is_novel = (novelty > max_novelty) | has_novel_proteins
    logger.debug(
        "%d of %d cells are unknown: novelty above %.2f.",
        is_novel.sum(),
        len(is_novel),
        max_novelty,
    )

    key = key_added or f"{label_key.rpartition(':')[2]}_predicted"
    table = pd.DataFrame(
        {
            key: pd.Categorical(
                np.where(is_novel, keys.UNKNOWN_LABEL, categories[predicted_codes])
            ),
            f"{key}_confidence": np.where(is_novel, 0, confidence),
            f"{key}_novelty": novelty,
        },
        index=query_latent.index,
    ).reindex(query.obs_names)
    if not inplace:
        return table
    for name, column in table.items():
        query.obs[name] = column
    return None
