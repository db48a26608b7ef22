"""The parts of a report that the template renders."""

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import NDArray

_DPI = 130


@dataclass
class Image:
    """A plot as a base64-encoded PNG."""

    alt_text: str
    png: str
    width: int


@dataclass(eq=False)
class Section:
    """One report section: a finding, its interpretation, and the supporting plots and table."""

    title: str
    finding: str
    interpretation: str
    images: list[Image] = field(default_factory=list)
    table: pd.DataFrame | None = None
    warnings: list[str] = field(default_factory=list)
    """Sentences for the list of what needs attention."""
    antibody_cards: list[Any] = field(default_factory=list)
    explorer: dict[str, Any] | None = None
    """The data of the interactive UMAP."""


def encode_base64(content: bytes) -> str:
    """Return `content` as text for the page."""
    return base64.b64encode(content).decode()


def join_names(names: Iterable[object], max_count: int = 8) -> str:
    """Return `names` as the list of a sentence, with the number of those after `max_count`."""
    texts = list(map(str, names))
    if len(texts) > max_count:
        texts[max_count:] = [f"{len(texts) - max_count} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def render_image(axes: Axes | NDArray[np.object_], alt_text: str) -> Image:
    """Render and close the figure of `axes`."""
    figure, buffer = np.ravel(np.asarray(axes))[0].get_figure(root=True), io.BytesIO()
    assert figure is not None
    try:
        figure.savefig(buffer, format="png", dpi=_DPI, metadata={"Software": None})
    finally:
        plt.close(figure)
    return Image(alt_text, encode_base64(buffer.getvalue()), round(96 * figure.get_figwidth()))
