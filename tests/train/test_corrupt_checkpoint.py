import zipfile

import pytest
import torch
from helpers import TRAIN_OPTIONS, create_model


def test_train_rejects_checkpoint_with_bad_crc(mdata, tmp_path):
    path, weights = tmp_path / "fit.ckpt", torch.arange(100.0)
    torch.save({"weights": weights}, path)
    content = bytearray(path.read_bytes())
    content[content.index(weights.numpy().tobytes())] ^= 1
    path.write_bytes(content)
    assert zipfile.is_zipfile(path)
    with pytest.raises(ValueError, match="bad CRC"):
        create_model(mdata).train(1, checkpoint=path, **TRAIN_OPTIONS)
    assert path.read_bytes() == content
