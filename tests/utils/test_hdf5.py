import errno

import h5py
import mudata
import numpy as np
import pandas as pd

from totalvi._utils.hdf5 import _DeferredErrorFile, write_hdf5


def read_hdf5_structure(path):
    with h5py.File(path) as root:
        keys = ["/"]
        root.visit(keys.append)
        return {key: root[key].attrs.get("encoding-version") for key in keys}


def test_write_hdf5_matches_mudata(mdata, tmp_path):
    mdata["rna"].raw = mdata["rna"]
    mdata["rna"].obs["label"] = np.tile(["a", "b"], 120)
    write_hdf5(tmp_path / "actual.h5mu", mdata)
    mdata.write(tmp_path / "expected.h5mu")
    actual, expected = tmp_path / "actual.h5mu", tmp_path / "expected.h5mu"
    assert read_hdf5_structure(actual) == read_hdf5_structure(expected)
    assert actual.read_bytes()[:512] == expected.read_bytes()[:512]
    pd.testing.assert_frame_equal(mudata.read_h5mu(actual)["rna"].obs, mdata["rna"].obs)


def test_deferred_error_file_reads_back_writes_after_error(tmp_path, limit_file_size):
    with limit_file_size(4), _DeferredErrorFile(tmp_path / "file") as file:
        file.write(b"abc")
        file.write(b"defg")
        file.seek(5)
        file.write(b"X")
        file.seek(1)
        file.readinto(content := bytearray(b"?" * 7))
    assert content == b"bcdeXg\0"
    assert file.error.errno == errno.EFBIG
