"""Atomic writes, full disks, and outputs that alias an input."""

import errno
from pathlib import Path

import pytest

import totalvi as tv
from totalvi._utils.files import replace_files
from totalvi._utils.input_paths import record_input_paths


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("failing_rename", range(5))
def test_replace_files_restores_all_files_after_failed_rename(
    tmp_path, monkeypatch, failing_rename
):
    paths = [tmp_path / name for name in ("replaced", "deleted", "created", "last")]
    for path in (*paths[:2], paths[3]):
        path.write_text("earlier")
    expected_files, rename, rename_indices = read_files(tmp_path), Path.replace, iter(range(20))

    def fail_once(source, destination):
        if next(rename_indices) == failing_rename:
            raise PermissionError
        rename(source, destination)

    def write_files():
        with replace_files(paths) as temporary_paths:
            for path in (paths[0], *paths[2:]):
                temporary_paths[path].write_text("new")

    monkeypatch.setattr(Path, "replace", fail_once)
    with pytest.raises(PermissionError):
        write_files()
    assert read_files(tmp_path) == expected_files
    write_files()
    assert read_files(tmp_path) == dict.fromkeys(["replaced", "created", "last"], b"new")


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.9999])
@pytest.mark.parametrize("name", ["mdata.h5mu", "denoised.h5mu"])
def test_full_disk_preserves_existing_files(model, tmp_path, name, fraction, limit_file_size):
    def write_output():
        if name == "mdata.h5mu":
            model.save(tmp_path, overwrite=True, save_anndata=True)
        else:
            tv.tl.write_denoised(model, tmp_path / name, overwrite=True)

    write_output()
    expected_files = read_files(tmp_path)
    with (
        pytest.raises(OSError, match="Insufficient disk space") as raised,
        limit_file_size(int(fraction * len(expected_files[name]))),
    ):
        write_output()
    assert raised.value.errno == errno.EFBIG
    assert read_files(tmp_path) == expected_files


def test_write_denoised_rejects_other_formats_and_recorded_inputs(model, mdata, tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.h5mu.*to_csv"):
        tv.tl.write_denoised(model, tmp_path / "denoised.csv")
    (tmp_path / "input.h5mu").write_text("counts")
    record_input_paths(mdata, [tmp_path / "input.h5mu"])
    with pytest.raises(ValueError, match="would be overwritten"):
        tv.tl.write_denoised(model, tmp_path / "input.h5mu", mdata, overwrite=True)
    assert read_files(tmp_path) == {"input.h5mu": b"counts"}


@pytest.mark.parametrize("is_backed", [False, True])
def test_report_rejects_input_file_as_path(model, mdata, tmp_path, is_backed):
    mdata.write(path := tmp_path / "input.h5mu")
    with pytest.raises(ValueError, match="would be overwritten"):
        tv.report(model, tv.io.read(path, backed=is_backed), path, overwrite=True)
