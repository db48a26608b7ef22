"""The text of the parameters that many public functions share."""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any

_SHARED_PARAMETERS = {
    "adata": "The cells, matched to the model's features by name. By default the model's data.",
    "ax": "The axes to draw on. By default those of a new figure.",
    "batch_size": "The maximum number of cells in a chunk. It changes results only by rounding.",
    "de": "The table of :meth:`~totalvi.TOTALVI.differential_expression`.",
    "gene_list": "The genes to return, in the model's order. By default all.",
    "give_mean": "Return the posterior mean. If false, return independent samples.",
    "given_counts": "Condition each protein on the cell's count. If false, use only z.",
    "indices": "Indices, a boolean mask or names of cells, or a condition on `obs` such as\n"
    "``\"cell_type == 'B'\"``. By default all cells.",
    "mdata": "The cells. By default the model's data.",
    "modality": '``"rna"`` or ``"protein"``, to draw only those features.',
    "model": "A trained model.",
    "n_labels": "The number of features to label.",
    "n_samples": "A mean is at least as accurate as one of this many independent samples.\n"
    "If samples are returned, it is their number, by default one.",
    "palette": "A Matplotlib colormap or its name, a list of colors, or a color for each group.",
    "protein_list": "The proteins to return, in the model's order. By default all.",
    "reference_model": "The reference, or the directory that it was saved to.",
    "return_mean": "If false, return independent samples, along a last axis if there are several.",
    "return_numpy": "Return arrays, not DataFrames.",
    "return_reference_var_names": "Only return the reference's feature names.",
    "save_path": "The directory of the download. By default the user's cache directory.",
    "seed": "The random seed. `None` means `scvi.settings.seed`, or 0 if that is not set.",
    "silent": "Accepted as in scvi-tools. Queries print nothing.",
    "transform_batch": "Decode as if the cells were in this batch, or average over several.\n"
    "A protein is NaN if none of those batches measured it.",
}
_SECTION = re.compile(r"\n\n(?=\w[\w ]*\n-{3,}\n)")
_HEADER = "Parameters\n----------\n"


def _get_entry_names(entry: str) -> list[str]:
    return re.findall(r"\w+", entry.partition("\n")[0])


def add_shared_parameters[Function: Callable[..., Any]](function: Function) -> Function:
    """Add the shared text of each parameter that the numpydoc docstring does not describe."""
    summary, *sections = _SECTION.split(inspect.getdoc(function) or "")
    entries = []
    if sections and sections[0].startswith(_HEADER):
        entries = re.split(r"\n(?=\S)", sections.pop(0).removeprefix(_HEADER))
    names = list(inspect.signature(function).parameters)
    described_names = {name for entry in entries for name in _get_entry_names(entry)}
    entries += [
        f"{name}\n{textwrap.indent(_SHARED_PARAMETERS[name], '    ')}"
        for name in (_SHARED_PARAMETERS.keys() & names) - described_names
    ]
    entries.sort(key=lambda entry: names.index(_get_entry_names(entry)[0]))
    function.__doc__ = "\n\n".join([summary, _HEADER + "\n".join(entries), *sections])
    return function
