"""Migration of stored weights, in model files and in checkpoints."""

from typing import Any

_FORMAT3_NAMES = {
    "gene_centre": "gene_center",
    "gene_gain": "gene_scale",
    "input_gain": "input_scale",
    "state_head": "latent_head",
    "stickiness": "nonspecific_binding",
    "log_power": "log_loading",
}


def migrate_format3_weights(state: dict[str, Any]) -> None:
    """Convert the tensors or arrays of format 3 in place. Those of format 4 are unchanged.

    Format 3 has other attribute names, and bounds on the background priors.
    """
    for key in list(state):
        state[".".join(_FORMAT3_NAMES.get(name, name) for name in key.split("."))] = state.pop(key)
    for key in [key for key in state if key.endswith("protein_decoder.shared.lower")]:
        prefix = key.removesuffix("lower")
        state[prefix + "is_level_known"] = (state.pop(key) > -1e30).any(0)
        del state[prefix + "upper"]
