"""Saving the model and replacing earlier results."""

import errno
from pathlib import Path

import numpy as np
import pytest

import totalvi as tv
from totalvi.cli import _pipeline


@pytest.fixture
def run_arguments(model, mdata, tmp_path, monkeypatch):
    """The arguments of a run whose fit returns the session's model."""
    monkeypatch.setattr(tv.pp, "select_genes", lambda *_, **__: None)
    monkeypatch.setattr(tv.tl, "fit", lambda *_, **__: model)
    mdata.write(tmp_path / "input.h5mu")
    return tmp_path / "input.h5mu", "--out", tmp_path / "out", "--overwrite", "--no-filter"


@pytest.mark.parametrize("has_earlier_results", [False, True])
def test_failure_after_training_keeps_earlier_results_and_new_model(
    run_arguments,
    model,
    tmp_path,
    monkeypatch,
    capsys,
    has_earlier_results,
    run_command,
    read_files,
):
    def fail_after_one_output(arguments, model, mdata, outputs, **callbacks):
        outputs["report"].write_text("new report")
        raise MemoryError("out of\nmemory")

    monkeypatch.setattr(_pipeline, "run_analyses", fail_after_one_output)
    if has_earlier_results:
        model.save(tmp_path / "out" / "model", save_anndata=True)
        (tmp_path / "out" / "report.html").write_text("earlier report")
    earlier_files = read_files(tmp_path)
    assert run_command(*run_arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "out of memory" in line
    model_path = Path(line.partition("The fitted model is in ")[2].removesuffix(".")) / "model.npz"
    assert tv.TOTALVI.load(model_path).is_trained
    assert (model_path.parent.name == "model") != has_earlier_results
    new_paths = model_path, tmp_path / "out" / ".totalvi-work" / "manifest.json"
    assert read_files(tmp_path) == earlier_files | {path: path.read_bytes() for path in new_paths}


def test_overwrite_removes_all_earlier_results(
    run_arguments, model, tmp_path, monkeypatch, run_command
):
    monkeypatch.setattr(_pipeline, "run_analyses", lambda *_, **__: None)
    model.save(tmp_path / "out" / "model", save_anndata=True)
    (tmp_path / "out" / "markers.csv").write_text("earlier markers")
    assert run_command(*run_arguments) == 0
    names = {path.name for path in (tmp_path / "out").rglob("*")}
    assert names == {"model", "model.npz", "settings.json"}


def test_full_output_disk_saves_the_model_in_tmpdir(
    run_arguments, tmp_path, monkeypatch, capsys, run_command
):
    save_arrays = np.savez

    def fail_in_output_directory(path, **arrays):
        if path.is_relative_to(tmp_path / "out"):
            raise OSError(errno.ENOSPC, "No space left on device")
        save_arrays(path, **arrays)

    monkeypatch.setattr(np, "savez", fail_in_output_directory)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert run_command(*run_arguments) == 1
    (model_directory,) = tmp_path.glob("totalvi-model-*")
    message = capsys.readouterr().err
    assert "Insufficient disk space" in message
    assert str(model_directory) in message
    assert tv.TOTALVI.load(model_directory).is_trained
