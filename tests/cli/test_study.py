import pandas as pd

import totalvi as tv
from totalvi._utils.hdf5 import write_hdf5


def test_run_tests_the_conditions_of_a_sample_sheet(tmp_path, run_command):
    mdata = tv.datasets.simulate(
        600, 60, 8, cell_types=2, n_batches=1, n_donors=6, effect_fold_change=4
    )
    obs, paths = mdata["rna"].obs.copy(), []
    mdata["rna"].obs = obs[["cell_type"]]
    for donor in obs["donor"].unique():
        paths.append(tmp_path / f"{donor}.h5mu")
        write_hdf5(paths[-1], mdata[obs["donor"] == donor].copy())
    sheet = obs[["donor", "condition"]].drop_duplicates().set_axis(["patient", "status"], axis=1)
    sheet.to_excel(tmp_path / "samples.xlsx", index=False)
    design = (
        "--condition-key status --donor-key patient --groupby cell_type --max-epochs 10 --no-filter"
    )
    assert (
        run_command(
            *paths,
            "--metadata",
            tmp_path / "samples.xlsx",
            *design.split(),
            "--out",
            tmp_path / "out",
        )
        == 0
    )
    hits = pd.read_csv(tmp_path / "out/conditions.csv").query("is_de and modality == 'rna'")
    effects = mdata["rna"].var["effect_log2"][hits["feature"]].to_numpy()
    assert len(hits) > 3
    assert (effects * hits["lfc"] > 0).mean() > 0.8
    assert pd.read_csv(tmp_path / "out/abundance.csv")["n_case"].tolist() == [3, 3]
    assert "Expression between conditions" in (tmp_path / "out/report.html").read_text("utf-8")
