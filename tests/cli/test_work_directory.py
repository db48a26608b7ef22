"""Runs from disk, and resuming them."""

import os
import shutil

import mudata
import numpy as np
import pandas as pd
import pytest
from helpers import subset_mudata
from scipy import sparse

import totalvi as tv
from totalvi._utils.hdf5 import write_hdf5
from totalvi.cli import _pipeline
from totalvi.cli._parser import create_parser
from totalvi.cli._work_directory import WorkDirectory
from totalvi.train._checkpoint import ResumeCheckpoint


def raise_interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.fixture
def input_paths(tmp_path, monkeypatch):
    """Two samples with different panels. The report, which is slow, is disabled."""
    monkeypatch.setattr(tv, "report", lambda *_, **__: None)
    mdata = tv.datasets.simulate(80, 30, 5, n_batches=1, cell_types=2)
    paths = [tmp_path / "a.h5mu", tmp_path / "b.h5mu"]
    write_hdf5(paths[0], subset_mudata(mdata, range(40)))
    write_hdf5(paths[1], subset_mudata(mdata, range(40, 80), proteins=[0, 1, 2, 3]))
    return paths


def enable_work_files(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setattr(_pipeline, "_MAX_IN_MEMORY_VALUES", 0)
    monkeypatch.setattr(_pipeline, "_MIN_CHECKPOINT_CELLS", 0)
    monkeypatch.setattr("totalvi._utils.hdf5._COPY_CHUNK_SIZE", 150)
    monkeypatch.setattr("totalvi.data.matrix._source._MAX_IN_MEMORY_VALUES", 0)


def test_interrupted_run_from_disk_resumes_and_equals_run_in_memory(
    input_paths, tmp_path, monkeypatch, run_command
):
    arguments = *input_paths, "--max-epochs", 2, "--traceback", "--out"
    assert run_command(*arguments, tmp_path / "memory") == 0
    enable_work_files(monkeypatch)
    epochs, save_checkpoint = [], ResumeCheckpoint.on_train_epoch_end

    def interrupt_first_epoch(self, trainer, plan):
        save_checkpoint(self, trainer, plan)
        epochs.append(trainer.current_epoch)
        if len(epochs) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(ResumeCheckpoint, "on_train_epoch_end", interrupt_first_epoch)
    with pytest.warns(match="was stopped"), pytest.raises(KeyboardInterrupt):
        run_command(*arguments, tmp_path / "disk")
    monkeypatch.setattr(tv.io, "read", None)
    with monkeypatch.context() as patch:
        patch.setattr(tv.tl, "impute", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_command(*arguments, tmp_path / "disk")
    assert (tmp_path / "disk" / "model" / "model.npz").exists()
    assert run_command(*arguments, tmp_path / "disk") == 0
    assert epochs == [0, 1]

    directories = tmp_path / "disk", tmp_path / "memory"
    actual_names, expected_names = ({path.name for path in root.rglob("*")} for root in directories)
    assert actual_names == expected_names
    actual, expected = (mudata.read_h5mu(root / "results.h5mu") for root in directories)
    np.testing.assert_allclose(actual.obsm["X_totalvi"], expected.obsm["X_totalvi"], atol=1e-4)
    pd.testing.assert_frame_equal(actual.uns["filter_cells"], expected.uns["filter_cells"])
    for name, adata in expected.mod.items():
        pd.testing.assert_frame_equal(actual[name].obs, adata.obs)
        for layer in adata.layers:
            matrices = (sparse.csr_array(data.layers[layer]) for data in (actual[name], adata))
            np.testing.assert_allclose(*(matrix.toarray() for matrix in matrices), rtol=1e-3)


@pytest.mark.parametrize("change", [None, "argument", "mtime", "size"])
def test_work_files_are_reused_only_if_signature_is_unchanged(tmp_path, change):
    def open_work_directory(*options):
        argv = ["run", str(tmp_path), "--out", str(tmp_path / "out"), *options]
        return WorkDirectory(create_parser().parse_args(argv), [tmp_path], [])

    (input_path := tmp_path / "matrix.mtx").touch()
    os.utime(input_path, (0, 0))
    open_work_directory().prepare_path("fit.ckpt").touch()
    input_path.write_text("counts" if change == "size" else "")
    os.utime(input_path, (0, int(change == "mtime")))
    work_directory = open_work_directory("--seed=1" if change == "argument" else "--quiet")
    assert work_directory.has_file("fit.ckpt") == (change is None)
    assert work_directory.prepare_path("fit.ckpt").exists() == (change is None)


def test_find_model_ignores_copied_directory_and_modified_file(tmp_path):
    def open_work_directory(name):
        arguments = create_parser().parse_args(["demo", "--out", str(tmp_path / name)])
        return WorkDirectory(arguments, [], [])

    (model_path := tmp_path / "out" / "model" / "model.npz").parent.mkdir(parents=True)
    model_path.touch()
    open_work_directory("out").record_model(model_path)
    assert open_work_directory("out").find_model() == model_path.resolve()
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    assert open_work_directory("copy").find_model() is None
    model_path.write_text("another model")
    assert open_work_directory("out").find_model() is None


@pytest.mark.parametrize("file_name", ["cells.csv", "cells.csv.backup"])
def test_resumed_run_deletes_temporary_directory_without_backups(tmp_path, file_name):
    arguments = create_parser().parse_args(["demo", "--out", str(tmp_path)])
    for name in (".unfinished-first", ".unfinished-second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / file_name).touch()
        WorkDirectory(arguments, [], []).record_temporary_directories([tmp_path / name])
    assert (tmp_path / ".unfinished-first").exists() == file_name.endswith(".backup")
    assert (tmp_path / ".unfinished-second").exists()


def test_run_rejects_input_in_work_directory(tmp_path, run_command, capsys):
    (input_path := tmp_path / ".totalvi-work" / "joined.h5mu").parent.mkdir()
    input_path.touch()
    assert run_command(input_path, "--out", tmp_path) == 1
    assert "is in the work directory" in capsys.readouterr().err
    assert input_path.exists()
