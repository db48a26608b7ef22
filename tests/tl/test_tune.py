import itertools

import pytest
from helpers import copy_with_value
from lightning.pytorch.callbacks import LambdaCallback

import totalvi as tv

TUNE_OPTIONS = {"max_epochs": 4, "accelerator": "cpu", "batch_key": "batch"}


def test_tune_prunes_low_learning_rates_and_resumes(mdata, tmp_path):
    options = {
        "storage": tmp_path / "study.log",
        "search_space": {"lr": [1e-6, 2e-2]},
        **TUNE_OPTIONS,
    }
    initial_result = tv.tl.tune(mdata, n_trials=2, **options)
    result = tv.tl.tune(mdata, n_trials=8, **options)
    assert len(result.trials) == 8
    assert result.trials[:2].equals(initial_result.trials)
    assert (
        result.best_params == result.study.trials[result.trials["log_likelihood"].idxmax()].params
    )
    assert result.best_params != {"lr": 1e-6}
    assert set(result.trials["lr"][result.trials["state"] == "pruned"]) == {1e-6}
    assert not mdata.obsm.keys() - {"rna", "prot"}
    with pytest.raises(ValueError, match="created with different data"):
        tv.tl.tune(copy_with_value(mdata, "rna", 0, 0, 999), **options)


def test_tune_timeout_stops_running_trial_and_keeps_completed_trials(mdata, monkeypatch):
    clock = type("Clock", (), {"monotonic": itertools.count().__next__})  # A second for each step.
    monkeypatch.setattr("totalvi.tl._tune.time", clock)
    result = tv.tl.tune(mdata, timeout=20, **TUNE_OPTIONS)
    assert result.trials["state"].tolist() == ["complete", "stopped"]
    assert result.best_params == {}
    with pytest.raises(RuntimeError, match="No trial finished"):
        tv.tl.tune(mdata, timeout=2, **TUNE_OPTIONS)


def test_tune_accepts_single_callback(mdata):
    calls = []
    callback = LambdaCallback(on_fit_start=lambda *_: calls.append("start"))
    tv.tl.tune(mdata, n_trials=1, callbacks=callback, **TUNE_OPTIONS)
    assert calls == ["start"]


def test_tune_rejects_invalid_arguments(mdata, tmp_path):
    (tmp_path / "notes.txt").write_text("user content")
    for options, message in (
        ({"search_space": {"n_latnet": [5]}}, "Did you mean 'n_latent'"),
        ({"search_space": {"n_latent": 5}}, "list of choices"),
        ({"search_space": {"train_size": [0.5]}}, "held-out cells"),
        ({"storage": tmp_path / "notes.txt"}, "not an Optuna journal file"),
    ):
        with pytest.raises(ValueError, match=message):
            tv.tl.tune(mdata, **options)
    assert (tmp_path / "notes.txt").read_text() == "user content"
