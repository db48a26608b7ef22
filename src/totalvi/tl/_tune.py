"""Hyperparameter search that maximizes the held-out likelihood."""

import hashlib
import logging
import math
import os
import time
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from lightning.pytorch import Callback, LightningModule, Trainer

from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.exceptions import TrainingStoppedWarning
from totalvi._utils.warning_filters import suppress_warnings
from totalvi.data import Container
from totalvi.model import TOTALVI, read_context, serialize_for_fingerprints
from totalvi.tl._common.options import split_kwargs
from totalvi.tl._fit import prepare_fit

logger = logging.getLogger(__name__)

SEARCH_SPACE: dict[str, list[Any] | tuple[float, float]] = {
    "n_latent": [10, 20, 30],
    "n_hidden": [64, 128, 256],
    "dropout_rate": [0.0, 0.05, 0.1, 0.2],
    "lr": (2e-3, 2e-2),
}
_STUDY_NAME = "totalvi"
_N_MC_SAMPLES = 100
_VALIDATION_FRACTION, _MAX_VALIDATION_CELLS = 0.1, 2_000
# Early in the KL warm-up, the ELBO is a poor predictor of the final ELBO.
_PERCENT_BEFORE_PRUNING = 40
_SPLIT_AND_SEED_ARGUMENTS = {
    "seed",
    "train_size",
    "validation_size",
    "external_indexing",
    "shuffle_set_split",
}


class Tuning(NamedTuple):
    """The result of a search."""

    best_params: dict[str, Any]
    """Keyword arguments for :func:`totalvi.tl.fit`. Empty if the defaults were best."""
    trials: pd.DataFrame
    """Each trial's ``log_likelihood`` per held-out cell, ``state``, ``seconds`` and parameters."""
    study: Any
    """Optuna's study."""


class _SearchTimeoutError(Exception):
    pass


class _PruningCallback(Callback):
    """Stop a trial if its validation ELBO is below the median, or if `deadline` has passed."""

    def __init__(self, trial: Any, deadline: float) -> None:
        self.trial, self.deadline, self.percent = trial, deadline, -1

    def on_train_batch_start(self, *_: Any) -> None:
        if time.monotonic() > self.deadline:
            raise _SearchTimeoutError

    def on_validation_end(self, trainer: Trainer, _: LightningModule) -> None:
        from optuna import TrialPruned

        percent = 100 * (trainer.current_epoch + 1) // (trainer.max_epochs or 1)
        if self.percent < percent < 100:
            self.percent = percent
            self.trial.report(-float(trainer.callback_metrics["elbo_validation"]), percent)
            if self.trial.should_prune():
                raise TrialPruned


def _suggest_value(trial: Any, name: str, values: Any) -> Any:
    if isinstance(values, list):
        return trial.suggest_categorical(name, values)
    suggest = (
        trial.suggest_int
        if all(isinstance(bound, int) for bound in values)
        else trial.suggest_float
    )
    return suggest(name, *values, log=values[0] > 0)


def _check_search_space(space: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    split_kwargs(space, TOTALVI.__init__)
    if not space:
        raise ValueError("`search_space` is empty. Pass arguments of the model or of `train`.")
    if reserved_names := sorted(_SPLIT_AND_SEED_ARGUMENTS & set(space)):
        raise ValueError(
            "`search_space` must not change the seed or the held-out cells. "
            f"Remove {reserved_names}."
        )
    if duplicate_names := sorted(set(options) & set(space)):
        raise ValueError(
            f"`search_space` and `options` both contain {duplicate_names}. Pass each only once."
        )
    for name, values in space.items():
        is_range = isinstance(values, tuple) and len(values) == 2 and values[0] < values[1]
        if not (is_range or (isinstance(values, list) and values)):
            raise ValueError(
                f"`search_space[{name!r}]` must be a list of choices or a tuple (low, high), "
                f"got {values}."
            )


def _open_study(storage: Any, fingerprints: list[str], seed: int) -> Any:
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    if storage is not None:
        path = Path(storage).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():  # Optuna would append to any file.
            with path.open("rb") as file:
                if file.read(10) not in (b"", b'{"op_code"'):
                    raise ValueError(
                        f"`storage` ({path}) is not an Optuna journal file. Choose another path."
                    )
        storage = JournalStorage(JournalFileBackend(str(path)))
    study = optuna.create_study(
        storage=storage,
        study_name=_STUDY_NAME,
        direction="maximize",
        load_if_exists=True,
        pruner=optuna.pruners.MedianPruner(3, _PERCENT_BEFORE_PRUNING),
    )
    if study.user_attrs.get("fingerprint", fingerprints[0]) not in fingerprints:
        raise ValueError(
            "The study in `storage` was created with different data, `options` or `search_space`, "
            "so its scores are not comparable. Choose another path."
        )
    study.set_user_attr("fingerprint", fingerprints[0])
    # A resumed search must not repeat the random samples of its first trials.
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=6, seed=seed + len(study.trials))
    return study


@add_shared_parameters
def tune(
    mdata: Container,
    *,
    n_trials: int = 20,
    timeout: float | None = None,
    storage: str | os.PathLike[str] | None = None,
    search_space: Mapping[str, Any] | None = None,
    use_highly_variable: bool = True,
    seed: int = 0,
    **options: Any,
) -> Tuning:
    """Search for the hyperparameters with the highest held-out marginal likelihood.

    Requires Optuna, from the extra ``totalvi[tune]``. The first trial has the defaults. All trials
    hold out the same cells, and a trial whose validation ELBO is below the median is pruned. A
    higher likelihood need not mean better clusters or integration, so check those too.

    Parameters
    ----------
    mdata
        Raw counts, as for :func:`totalvi.tl.fit`. It is not changed.
    n_trials
        The total number of trials, including any trials that `storage` already holds.
    timeout
        Seconds after which to stop, even within a trial. Ctrl-C also returns the trials so far.
    storage
        The path of the study's journal file. If it exists, the search resumes.
    search_space
        Arguments of the model or of `train`, each with a list of choices or a tuple (low, high).
        By default `n_latent`, `n_hidden`, `dropout_rate` and `lr`, unless given as options.
    use_highly_variable
        As in :func:`fit`.
    options
        As for :func:`totalvi.tl.fit`, such as `batch_key`. They apply to every trial.

    Returns
    -------
    The best hyperparameters, and the table of all trials.

    Examples
    --------
    >>> params = tune(mdata.copy(), n_trials=2, max_epochs=3).best_params
    >>> best = tv.tl.fit(mdata.copy(), max_epochs=3, enable_progress_bar=False, **params)
    """
    if find_spec("optuna") is None:
        raise ImportError("`tune` requires Optuna: pip install optuna")
    from optuna import TrialPruned
    from optuna.trial import TrialState

    if n_trials < 1:
        raise ValueError(f"`n_trials` must be positive, got {n_trials}.")
    if not (timeout is None or timeout > 0):
        raise ValueError(f"`timeout` must be positive or None, got {timeout}.")
    if "checkpoint" in options:
        raise ValueError("`tune` does not support `checkpoint`. To resume, pass `storage`.")
    deadline = time.monotonic() + (timeout or math.inf)
    space = search_space
    if space is None:
        space = {name: values for name, values in SEARCH_SPACE.items() if name not in options}
    _check_search_space(space, options)
    data, model_kwargs, train_kwargs = prepare_fit(
        mdata, options, use_highly_variable=use_highly_variable
    )
    default_model = TOTALVI(data, **model_kwargs)
    cells = read_context(default_model, None).cells
    if not _SPLIT_AND_SEED_ARGUMENTS & set(train_kwargs):
        train_kwargs["validation_size"] = min(
            _VALIDATION_FRACTION, _MAX_VALIDATION_CELLS / len(cells)
        )
    callbacks = train_kwargs.pop("callbacks", None) or []
    if isinstance(callbacks, Callback):
        callbacks = [callbacks]
    train_kwargs.pop("enable_progress_bar", None)
    fingerprint_values = [cells.counts_digest, default_model.schema, default_model.setup, seed]
    fingerprint_values += [
        sorted(mapping.items()) for mapping in (model_kwargs, train_kwargs, space)
    ]
    fingerprints = [
        hashlib.sha256(text).hexdigest() for text in serialize_for_fingerprints(fingerprint_values)
    ]
    del default_model, cells

    def evaluate_trial(trial: Any, params: dict[str, Any]) -> float:
        trial_model_kwargs, trial_train_kwargs = split_kwargs(params, TOTALVI.__init__)
        model = TOTALVI(data, **model_kwargs, **trial_model_kwargs, seed=seed)
        trial_callbacks = [*callbacks, _PruningCallback(trial, deadline)]
        with suppress_warnings(TrainingStoppedWarning):
            model.train(
                **train_kwargs,
                **trial_train_kwargs,
                callbacks=trial_callbacks,
                enable_progress_bar=False,
            )
        if model.stopped_early:
            raise KeyboardInterrupt
        if not len(model.validation_indices):
            raise ValueError("`tune` requires validation cells, got 0. Lower `train_size`.")
        return float(
            model.get_marginal_ll(indices=model.validation_indices, n_mc_samples=_N_MC_SAMPLES)
        )

    with suppress_warnings(logger="optuna"):
        study = _open_study(storage, fingerprints, seed)
        while len(study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])) < n_trials:
            trial = study.ask()
            params = {}
            if study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED]):
                params = {
                    name: _suggest_value(trial, name, values) for name, values in space.items()
                }
            try:
                log_likelihood = evaluate_trial(trial, params)
            except (TrialPruned, FloatingPointError):  # A diverged fit counts as pruned.
                study.tell(trial, state=TrialState.PRUNED)
            except (_SearchTimeoutError, KeyboardInterrupt):
                study.tell(trial, state=TrialState.FAIL)
                break
            else:
                study.tell(trial, log_likelihood)
                logger.debug(
                    "Trial %d: %.2f with %s.",
                    trial.number,
                    log_likelihood,
                    params or "the defaults",
                )
    if not study.get_trials(states=[TrialState.COMPLETE]):
        raise RuntimeError(
            f"No trial finished with `timeout={timeout}`. Increase `timeout`, or decrease "
            "`max_epochs`."
        )
    trials = pd.DataFrame(
        {
            "log_likelihood": trial.value if trial.state == TrialState.COMPLETE else math.nan,
            "state": "stopped"
            if trial.state.name in ("FAIL", "RUNNING")
            else trial.state.name.lower(),
            "seconds": trial.duration.total_seconds() if trial.duration else math.nan,
            **trial.params,
        }
        for trial in study.trials
    )
    return Tuning(study.best_params, trials.rename_axis("trial"), study)
