"""Conversion between a model's state and the header and arrays of its file."""

import torch

from totalvi.model._prototypes import Prototypes
from totalvi.model._state import SPLIT_NAMES, ModelState, create_history_table
from totalvi.model.persistence._migrations import Arrays, Header
from totalvi.model.persistence._stored_records import (
    DIMENSIONS_FORMAT,
    MODULE_CONFIG_FORMAT,
    SCHEMA_FORMAT,
    SETUP_FORMAT,
)
from totalvi.model.queries._imputation_quality import create_empty_quality_table
from totalvi.module import BackgroundCalibration, TotalVIModule

_WEIGHTS_PREFIX, _CALIBRATION_PREFIX = "weights.", "background."
_PROTOTYPE_PREFIX = "prototypes."


def encode_state(state: ModelState) -> tuple[Header, Arrays]:
    """Return the header and the arrays for `state`."""
    module, history = state.module, state.history or {}
    header = {
        "settings": MODULE_CONFIG_FORMAT.encode(module.config),
        "shape": DIMENSIONS_FORMAT.encode(module.dimensions),
        "schema": SCHEMA_FORMAT.encode(state.schema),
        "layout": SETUP_FORMAT.encode(state.setup),
        "earlier_layouts": list(map(SETUP_FORMAT.encode, state.previous_setups)),
        "counts_digest": state.counts_digest,
        "seed": state.seed,
        "is_trained": state.is_trained,
        "stopped_early": state.stopped_early,
        "history": {name: list(table[name].items()) for name, table in history.items()},
        "cells_digest": state.cells_digest,
        "imputation_quality": state.imputation_quality.to_dict("list"),
    }
    tensors = module.state_dict(prefix=_WEIGHTS_PREFIX)
    if (calibration := module.protein_decoder.calibration) is not None:
        buffers = calibration.named_buffers()
        tensors |= {_CALIBRATION_PREFIX + name: tensor for name, tensor in buffers}
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    if state.prototypes is not None:
        arrays |= {
            _PROTOTYPE_PREFIX + name: array for name, array in state.prototypes._asdict().items()
        }
    return header, arrays | dict(state.split)


def _select_tensors(arrays: Arrays, prefix: str) -> dict[str, torch.Tensor]:
    names = [name for name in arrays if name.startswith(prefix)]
    return {name.removeprefix(prefix): torch.tensor(arrays[name]) for name in names}


def _decode_module(header: Header, arrays: Arrays) -> TotalVIModule:
    config = MODULE_CONFIG_FORMAT.decode(header["settings"])
    with torch.random.fork_rng([]):
        module = TotalVIModule(config, DIMENSIONS_FORMAT.decode(header["shape"]))
    module.load_state_dict(_select_tensors(arrays, _WEIGHTS_PREFIX))
    if tensors := _select_tensors(arrays, _CALIBRATION_PREFIX):
        module.protein_decoder.calibration = BackgroundCalibration(tensors)
    return module.eval()


def decode_state(header: Header, arrays: Arrays) -> ModelState:
    """Return the state, with its module on the CPU. `header` must be of the current format."""
    schema = SCHEMA_FORMAT.decode(header["schema"])
    history = {name: create_history_table(name, rows) for name, rows in header["history"].items()}
    prototype_keys = [_PROTOTYPE_PREFIX + name for name in Prototypes._fields]
    prototypes = [arrays[key] for key in prototype_keys if key in arrays]
    return ModelState(
        prototypes=Prototypes._make(prototypes) if prototypes else None,
        module=_decode_module(header, arrays),
        schema=schema,
        setup=SETUP_FORMAT.decode(header["layout"]),
        previous_setups=list(map(SETUP_FORMAT.decode, header["earlier_layouts"])),
        seed=header["seed"],
        is_trained=header["is_trained"],
        stopped_early=header["stopped_early"],
        history=history or None,
        imputation_quality=create_empty_quality_table(schema.proteins).assign(
            **header["imputation_quality"]
        ),
        split={name: arrays[name] for name in SPLIT_NAMES if name in arrays},
        cells_digest=header["cells_digest"],
        counts_digest=header["counts_digest"],
    )
