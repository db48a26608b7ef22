import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import scvi
from helpers import (
    convert_to_anndata,
)

import totalvi as tv


def replace_arrays(directory, **arrays):
    with np.load(directory / "model.npz") as archive:
        np.savez(directory / "model.npz", **dict(archive) | arrays)


@pytest.mark.parametrize("fraction", [0, 0.001, 0.5, 0.999])
def test_load_rejects_truncated_file(model_directory, fraction):
    content = (model_directory / "model.npz").read_bytes()
    (model_directory / "model.npz").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ValueError, match="truncated"):
        tv.TOTALVI.load(model_directory)


def test_load_rejects_flipped_bit_in_weights(model, model_directory):
    content = bytearray((model_directory / "model.npz").read_bytes())
    content[content.index(model.module.log_dispersion.detach().numpy().tobytes())] ^= 1
    (model_directory / "model.npz").write_bytes(content)
    with pytest.raises(ValueError, match="corrupt"):
        tv.TOTALVI.load(model_directory)


def test_load_rejects_newer_format(model_directory):
    header = json.dumps({"format_version": 99, "totalvi_version": "9.0"})
    replace_arrays(model_directory, header=np.frombuffer(header.encode(), np.uint8))
    with pytest.raises(ValueError, match=r"version 99.*Upgrade totalvi to 9.0"):
        tv.TOTALVI.load(model_directory)


def test_load_does_not_execute_pickled_code(model_directory, tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    replace_arrays(model_directory, train_indices=np.array([PicklePayload()], object))
    (tmp_path / "model.pt").write_bytes(pickle.dumps(PicklePayload()))
    for read_model in (tv.TOTALVI.load, tv.TOTALVI.load_registry, tv.TOTALVI.view_setup_args):
        for directory in (model_directory, tmp_path):
            with pytest.raises(ValueError, match=r"not a totalvi model|scvi-tools model"):
                read_model(directory)
    assert not (tmp_path / "executed").exists()


@pytest.mark.filterwarnings("ignore")
def test_load_rejects_scvi_file_and_missing_file(mdata, tmp_path):
    adata = convert_to_anndata(mdata)
    scvi.model.TOTALVI.setup_anndata(adata, "protein_expression")
    scvi.model.TOTALVI(adata).save(str(tmp_path / "scvi"))
    with pytest.raises(ValueError, match=r"is a scvi-tools model.*scvi.model.TOTALVI.load"):
        tv.TOTALVI.load(tmp_path / "scvi")
    with pytest.raises(FileNotFoundError, match="No saved model"):
        tv.TOTALVI.load(tmp_path / "missing")
