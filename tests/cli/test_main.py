"""Argument validation and default sample names."""

import pytest

from totalvi.cli._main import _infer_sample_names


@pytest.mark.parametrize(
    "alias", ["file", "directory", "parent", "symlink", "hard_link", "link_in_directory", "protein"]
)
def test_run_rejects_output_that_aliases_input(alias, tmp_path, capsys, run_command, read_files):
    output_directory, link_path = tmp_path / "out", tmp_path / "links" / "link.h5mu"
    for directory in (output_directory, link_path.parent):
        directory.mkdir()
    for path in (output_directory / "results.h5mu", tmp_path / "rna.csv"):
        path.write_text("counts")
    create_link = link_path.hardlink_to if alias == "hard_link" else link_path.symlink_to
    create_link(output_directory / "results.h5mu")
    inputs = {
        "file": [output_directory / "results.h5mu"],
        "directory": [output_directory],
        "parent": [tmp_path],
        "link_in_directory": [link_path.parent],
        "protein": [tmp_path / "rna.csv", "--protein", output_directory],
    }.get(alias, [link_path])
    expected_files = read_files(tmp_path)
    assert run_command(*inputs, "--out", output_directory, "--overwrite") == 1
    assert "would be overwritten" in capsys.readouterr().err
    assert read_files(tmp_path) == expected_files


@pytest.mark.parametrize(
    "path",
    [
        "donor_filtered_feature_bc_matrix.h5",
        "donor.csv.gz",
        "donor.xlsx",
        "donor/outs",
        "donor/other/..",
        "outs/per_sample_outs/donor/count/sample_filtered_feature_bc_matrix.h5",
        "donor_RSEC_MolsPerCell_MEX.zip",
        "donor/counts_filtered/cells_x_genes.mtx",
        "donor/af_quant/alevin",
        "donor/all-sample/DGE_filtered",
    ],
)
def test_infer_sample_names_omits_generic_pipeline_names(path, tmp_path):
    assert _infer_sample_names([tmp_path / path]) == ["donor"]


def test_infer_sample_names_prefixes_duplicates_with_directories(tmp_path):
    assert _infer_sample_names([tmp_path / name / "rna.csv" for name in "xy"]) == ["x-rna", "y-rna"]
