"""A record in `uns` of which model's latent space an embedding in `obsm` belongs to."""

import hashlib

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi.data import Container, keys
from totalvi.model import TOTALVI


def compute_latent_space_id(model: TOTALVI) -> str:
    """Return a digest of the reference encoder's output weights.

    Mapping a query leaves them frozen, and does not widen them as it does the covariate weights.
    """
    weights = model.module.encoder.latent_head.weight.detach().float().cpu()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()


def _hash_rows(latent: pd.DataFrame) -> NDArray[np.uint64]:
    return pd.util.hash_pandas_object(latent.astype(np.float32), index=False).to_numpy()


def record_latent_space(model: TOTALVI, mdata: Container, key: str, latent: pd.DataFrame) -> None:
    """Record that `model` computed `latent`, the rows of ``obsm[key]``.

    Row hashes identify the embedding in any subset, and cease to match if the user replaces it.
    """
    record = {"id": compute_latent_space_id(model), "row_hashes": _hash_rows(latent)}
    mdata.uns[keys.LATENT_SPACES] = {**mdata.uns.get(keys.LATENT_SPACES, {}), key: record}


def find_latent_space_ids(mdata: Container, latent: pd.DataFrame) -> set[str]:
    """Return the IDs recorded for the rows of `latent`; empty for a custom embedding."""
    row_hashes = _hash_rows(latent)
    return {
        str(record["id"])
        for record in mdata.uns.get(keys.LATENT_SPACES, {}).values()
        if np.isin(row_hashes, record["row_hashes"]).any()
    }
