"""Copying of a MuData's global annotations to a new MuData."""

from collections.abc import Iterable, Mapping
from typing import Any

from mudata import MuData


def copy_annotations(
    annotations: Mapping[str, Any], modalities: Iterable[str], mdata: MuData
) -> None:
    """Copy `obs`, `obsm`, `obsp` and `uns` to `mdata`, except mudata's entries for `modalities`."""
    modality_names, rows = set(modalities), annotations["obs"].index.get_indexer(mdata.obs_names)
    for key, column in annotations["obs"].iloc[rows].items():
        if key.partition(":")[0] not in modality_names:
            mdata.obs[key] = column
    for key, values in annotations.get("obsm", {}).items():
        if key not in modality_names:
            mdata.obsm[key] = getattr(values, "iloc", values)[rows]
    for key, graph in annotations.get("obsp", {}).items():
        mdata.obsp[key] = graph[rows][:, rows]
    mdata.uns.update(annotations.get("uns", {}))
