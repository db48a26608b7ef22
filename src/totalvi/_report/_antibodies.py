"""The report section on antibodies: a verdict, a histogram and a UMAP for each."""

import io
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.image import imsave
from numpy.typing import NDArray

from totalvi._report._cell_types import BATCH
from totalvi._report._elements import Section, encode_base64, join_names
from totalvi._report._protein_sample import MISSING_LEVEL, ProteinSample
from totalvi.data import keys
from totalvi.tl._common.thresholds import estimate_thresholds

_BIN_COUNT = 50


class AntibodyCard(NamedTuple):
    """The plots of one antibody. Positions in the histogram are from 0 to 100."""

    name: str
    verdict: str
    outline: str
    """The points of an SVG polygon."""
    thresholds: list[float]
    ticks: dict[str, float]
    umap_png: str


def _compute_outline(counts: NDArray[np.floating], log_limit: float) -> str:
    """Return the histogram of log(1 + count). Each bin holds whole counts, and at least one."""
    edges = np.unique(np.expm1(np.linspace(0, log_limit, _BIN_COUNT)).round())
    x = np.log1p(edges) / np.log1p(edges[-1])
    heights = np.sqrt(np.histogram(counts, edges)[0] / np.diff(x))
    y = np.concatenate([[0], heights.repeat(2) / max(heights.max(), 1e-9), [0]])
    return " ".join(map("{:.1f},{:.1f}".format, 100 * x.repeat(2), 100 - 100 * y))


def _render_umaps(sample: ProteinSample) -> Iterator[str]:
    """Yield a PNG for each protein, with the mean level of the cells in each pixel."""
    size = int(np.clip(1.4 * np.sqrt(sample.cells.n_obs), 30, 100))
    points = sample.cells.obsm[keys.UMAP][:, :2]
    scaled = (points - points.min(0)) / np.ptp(points, axis=0).clip(min=1e-9)
    x, y = (scaled * (size - 1)).round().astype(int).T
    levels = pd.DataFrame(sample.levels, dtype=np.float32).where(sample.levels != MISSING_LEVEL)
    means = levels.groupby(y * size + x).mean().reindex(range(size**2))
    for _, pixels in means.items():
        buffer, image = io.BytesIO(), pixels.to_numpy().reshape(size, size)
        imsave(
            buffer,
            image,
            0,
            MISSING_LEVEL - 1,
            "viridis",
            "png",
            "lower",
            metadata={"Software": "totalvi"},
        )
        yield encode_base64(buffer.getvalue())


def _create_cards(sample: ProteinSample, verdicts: pd.Series) -> Iterator[AntibodyCard]:
    thresholds = estimate_thresholds(sample.counts, sample.foreground, sample.cells.obs[BATCH])
    for (name, column), png in zip(sample.counts.items(), _render_umaps(sample), strict=True):
        counts = column.dropna().to_numpy()
        limit = np.ceil(max(10, 1.5 * np.quantile(counts, 0.999) if len(counts) else 0))
        scale = 100 / np.log1p(limit)
        # The bin of a count extends to the next count.
        cuts = np.floor(thresholds[name][thresholds[name].between(0, limit - 1)]).unique() + 1
        ticks = [count for count in (0, 10, 100, 1_000, 10_000, 100_000) if count <= limit]
        yield AntibodyCard(
            str(name),
            verdicts.get(name, ""),
            _compute_outline(counts, np.log1p(limit)),
            np.round(scale * np.log1p(cuts), 1).tolist(),
            {re.sub("000$", "k", str(count)): round(scale * np.log1p(count), 1) for count in ticks},
            png,
        )


def _summarize_verdicts(rows: pd.DataFrame) -> dict[str, object]:
    counts = rows["verdict"].value_counts()
    by_batch = ", ".join(f"{name} in {count}" for name, count in counts.items())
    return {
        "verdict": counts.index[0],
        "positive cells, %": round(
            100 * np.average(rows["positive_share"], weights=rows["n_cells"]), 1
        ),
        "background count": round(rows["background"].median(), 1),
        "batches": by_batch if len(counts) > 1 else "",
        "note": "; ".join(filter(None, rows["reason"].unique())),
    }


def _list_warnings(qc: pd.DataFrame, verdicts: pd.Series) -> list[str]:
    warnings = []
    if len(names := verdicts.index[verdicts == "background only"]):
        warnings.append(
            f"No cells are positive for {join_names(names)}: either the staining failed, or these "
            "cells lack the target."
        )
    failed = qc["protein"][qc["verdict"] == "background only"]
    if len(names := verdicts.index[(verdicts == "good") & verdicts.index.isin(failed)]):
        warnings.append(f"In some batches only, no cells are positive for {join_names(names)}.")
    if not (verdicts == "good").any():
        warnings.append("No antibody clearly separates positive from negative cells.")
    return warnings


def build_antibodies_section(qc: pd.DataFrame, sample: ProteinSample) -> Section:
    """Report each antibody's verdict from the table `qc`, with its plots."""
    groups = qc.groupby("protein", sort=False)
    table = pd.DataFrame.from_dict(
        {name: _summarize_verdicts(rows) for name, rows in groups}, "index"
    )
    verdicts = table["verdict"]
    totals = ", ".join(f"{count} {name}" for name, count in verdicts.value_counts().items())
    aggregate_count = qc.groupby("batch")["n_aggregates"].first().sum()
    return Section(
        "Antibodies",
        f"Of {len(table)} antibodies: {totals}. {aggregate_count:,} cells carry aggregates.",
        "Each histogram shows the counts, with heights on a square-root scale. A red line is a "
        "batch's threshold between negative and positive cells. The UMAP shows the denoised level, "
        "from purple at zero to yellow at that antibody's highest.",
        table=table.rename_axis("antibody").reset_index(),
        warnings=_list_warnings(qc, verdicts),
        antibody_cards=list(_create_cards(sample, verdicts)),
    )
