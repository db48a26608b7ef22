import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import subset_mudata

import totalvi as tv
from totalvi._utils.hdf5 import write_hdf5


@pytest.mark.parametrize(
    ("samples", "batches", "input_count", "options", "expected_sizes"),
    [
        (["a/1", "b"], None, 1, [], {"a/1": 60, "b": 60}),
        (["a", "b", None], None, 1, [], {"a": 40, "b": 40, "unassigned": 40}),
        (["a", None], ["x", "y"], 1, ["--batch-key", "sample"], {"a": 60, "unassigned": 60}),
        (["a", "b", None], ["x", "y"], 1, ["--batch-key", "batch"], {"x": 60, "y": 60}),
        (["a", "b"], ["x", "y"], 1, [], {"x": 60, "y": 60}),
        (["a", "b"], ["x", "x", "y", "y"], 1, [], {"a-x": 30, "a-y": 30, "b-x": 30, "b-y": 30}),
        (["a", None], None, 2, [], {"first-a": 60, "first-unassigned": 60, "second": 120}),
        (["a", "b"], None, 2, ["--batch-key", "sample"], {"a": 60, "b": 60, "second": 120}),
    ],
)
def test_run_assigns_batch_to_each_sample_in_file(
    mdata,
    tmp_path,
    monkeypatch,
    samples,
    batches,
    input_count,
    options,
    expected_sizes,
    run_command,
):
    models = []

    def set_up_and_stop(mdata, batch_key, ambient, **_):
        tv.TOTALVI.setup_mudata(mdata, batch_key=batch_key, ambient=ambient)
        models.append(tv.TOTALVI(mdata))
        raise KeyboardInterrupt

    monkeypatch.setattr(tv.tl, "fit", set_up_and_stop)
    for adata in mdata.mod.values():
        adata.obs = adata.obs[[]]
    first, second = subset_mudata(mdata, range(120)), subset_mudata(mdata, range(120, 240))
    first.obs["sample"] = pd.Categorical(np.resize(samples, 120))
    if batches:
        first["rna"].obs["batch"] = np.resize(batches, 120)
    paths = [tmp_path / "first.h5mu", tmp_path / "second.h5mu"][:input_count]
    for path, data, ambient_level in zip(paths, (first, second), (2, 5), strict=False):
        droplet_counts = np.full((30, 8), ambient_level, np.float32)
        data.uns["empty_droplets"] = AnnData(droplet_counts, var=data["prot"].var[[]])
        write_hdf5(path, data)
    assert run_command(*paths, "--out", tmp_path / "out", "--no-filter", *options) == 130
    (model,) = models
    assert model.batch_names.value_counts().to_dict() == expected_sizes
    for batch in expected_sizes:
        levels = model.setup.ambient[batch if input_count > 1 else ""]
        assert round(levels["protein1"]) == (5 if batch == "second" else 2)
