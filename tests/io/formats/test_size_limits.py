import gzip
import tarfile
import zipfile
from types import SimpleNamespace

import h5py
import psutil
import pytest
import zarr
from anndata import AnnData
from files import make_count_table, write_h5, write_lines
from mudata import MuData
from scipy import sparse

import totalvi as tv
from totalvi._utils.limits import check_memory


@pytest.fixture(autouse=True)
def limit_free_memory(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**9))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("2 3 5000000000", "declares 5,000,000,000 entries"),
        ("30000 1000000 5000000000", "GB of memory is free"),
        ("30000 1000000 9000000000", "stored counts; the limit"),
    ],
)
def test_read_rejects_oversized_matrix_market(header, message, tmp_path):
    lines = ["%%MatrixMarket matrix coordinate integer general", header, "1 1 1"]
    with pytest.raises(ValueError, match=message):
        tv.io.read(write_lines(tmp_path / "matrix.mtx", lines))


@pytest.mark.filterwarnings("ignore:.*(zarr|Zarr|Consolidated)")
@pytest.mark.parametrize("suffix", [".h5", ".h5ad", ".h5mu", ".zarr"])
def test_read_rejects_oversized_store(suffix, tmp_path):
    path, adata = tmp_path / f"data{suffix}", AnnData(sparse.eye(2, format="csr"))
    name = {".h5": "matrix/data", ".h5mu": "mod/rna/X/data"}.get(suffix, "X/data")
    if suffix == ".h5":
        write_h5(path, make_count_table())
    elif suffix == ".zarr":
        adata.write_zarr(path)
    else:
        (MuData({"rna": adata}) if suffix == ".h5mu" else adata).write(path)
    for size, message in [(10**9, "GB of memory is free"), (10**10, "stored counts; the limit")]:
        if suffix == ".zarr":
            zarr.create_array(path, name=name, shape=(size,), dtype="f4", overwrite=True)
            zarr.consolidate_metadata(path)
        else:
            with h5py.File(path, "a") as file:
                del file[name]
                file.create_dataset(name, (size,), "f4", chunks=True)
        with pytest.raises(ValueError, match=message):
            tv.io.read(path)


def test_read_backed_opens_dense_matrix_larger_than_memory(tmp_path):
    path = tmp_path / "data.h5ad"
    AnnData(sparse.csr_matrix((20_000, 20_000))).write(path)
    with h5py.File(path, "a") as file:
        del file["X"]
        file.create_dataset("X", (20_000, 20_000), "f4", chunks=True)
    with pytest.raises(ValueError, match="backed=True"):
        tv.io.read(path)
    assert tv.io.read(path, backed=True)["rna"].shape == (20_000, 20_000)


@pytest.mark.parametrize(
    ("size", "message"), [(65 * 10**9, "bytes; the limit"), (30 * 10**9, "compression ratio")]
)
def test_read_rejects_oversized_tar_at_member_header(size, message, tmp_path):
    member = tarfile.TarInfo("reads.bam")
    member.size = size
    (tmp_path / "run.tar.gz").write_bytes(gzip.compress(member.tobuf()))
    with pytest.raises(ValueError, match=message):
        tv.io.read(tmp_path / "run.tar.gz")


def test_read_rejects_oversized_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "run.zip", "w") as archive:
        archive.writestr("matrix.mtx", "")
        archive.getinfo("matrix.mtx").file_size = 65 * 10**9
    with pytest.raises(ValueError, match="bytes; the limit"):
        tv.io.read(tmp_path / "run.zip")


@pytest.mark.parametrize("name", ["rna.csv.gz", "matrix.mtx.gz"])
def test_read_rejects_oversized_line_before_its_end(name, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress(b"1," * 2**19) * 64 + b"invalid gzip member")
    with pytest.raises(ValueError, match="characters; the limit"):
        tv.io.read(tmp_path / name)


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="psutil has no RLIMIT_AS here")
def test_check_memory_respects_address_space_limit(monkeypatch):
    check_memory(10**8)
    limit = psutil.Process().memory_info().vms + 10**8
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (limit, limit))
    with pytest.raises(ValueError, match="of memory is free"):
        check_memory(10**8)
