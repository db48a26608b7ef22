import numpy as np
import pytest
from helpers import TRAIN_OPTIONS, copy_with_value, create_model, get_outputs

import totalvi as tv


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_resumed_fit_equals_uninterrupted_fit(
    mdata, tmp_path, recipe, call_at_step, interrupt_at_step
):
    options = {"max_epochs": 12, "batch_size": 64, **TRAIN_OPTIONS}
    uninterrupted, interrupted, resumed, resumed_after_completion = (
        create_model(mdata, recipe=recipe) for _ in range(4)
    )
    uninterrupted.train(**options)
    options["checkpoint"] = tmp_path / "fit.ckpt"
    with pytest.warns(UserWarning, match="stopped"):
        interrupted.train(callbacks=[interrupt_at_step(22)], **options)
    step_zero_calls = []
    resumed.train(callbacks=[call_at_step(0, step_zero_calls.append)], **options)
    assert not step_zero_calls, "training restarted from step 0"
    resumed_after_completion.train(**options)
    interrupted.train(**options)
    with pytest.raises(ValueError, match="starting model"):
        uninterrupted.train(**options)
    for model in (resumed, resumed_after_completion, interrupted):
        np.testing.assert_array_equal(get_outputs(model), get_outputs(uninterrupted))
        assert all(
            model.history[name].equals(table) for name, table in uninterrupted.history.items()
        )


def test_checkpoint_rejects_different_fit_or_truncated_file(mdata, tmp_path):
    path = tmp_path / "fit.ckpt"
    create_model(mdata).train(2, checkpoint=path, **TRAIN_OPTIONS)
    with pytest.raises(ValueError, match="differs in data or starting model"):
        create_model(copy_with_value(mdata, "prot", 0, 0, 77)).train(
            2, checkpoint=path, **TRAIN_OPTIONS
        )
    with pytest.raises(ValueError, match="differs in n_epochs"):
        create_model(mdata).train(3, checkpoint=path, **TRAIN_OPTIONS)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match="corrupt or incomplete"):
        create_model(mdata).train(2, checkpoint=path, **TRAIN_OPTIONS)


def test_checkpoint_rejects_different_controls_or_reference(mdata, tmp_path):
    options = {"max_epochs": 1, "checkpoint": tmp_path / "fit.ckpt", **TRAIN_OPTIONS}
    reference = tv.tl.fit(mdata, **options)
    with pytest.raises(ValueError, match="another fit"):
        tv.tl.fit(mdata, isotype_controls=[], **options)
    options["checkpoint"] = tmp_path / "query.ckpt"
    tv.tl.map_query(reference, mdata["rna"].copy(), **options)
    reference.train(1, **TRAIN_OPTIONS)
    with pytest.raises(ValueError, match="another fit"):
        tv.tl.map_query(reference, mdata["rna"].copy(), **options)
