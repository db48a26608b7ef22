import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from helpers import convert_to_anndata, to_dense_frame
from mudata import MuData

import totalvi as tv

R_PROGRAM = """
source("export/read_totalvi.R")
sce <- read_sce("export")
object <- suppressWarnings(read_seurat("export"))
get_assay <- function(name, slot) as.matrix(methods::slot(object[[name]], slot))
protein <- SingleCellExperiment::altExp(sce, "ADT")
results <- list(
  sce_rna = as.matrix(SummarizedExperiment::assay(sce)),
  sce_counts = SummarizedExperiment::assay(protein, "counts"),
  sce_denoised = SummarizedExperiment::assay(protein, "denoised"),
  sce_latent = t(SingleCellExperiment::reducedDim(sce, "totalvi")),
  seurat_rna = as.matrix(SeuratObject::GetAssayData(object[["RNA"]], "counts")),
  seurat_counts = get_assay("ADT", "counts"),
  seurat_denoised = get_assay("denoised", "data"),
  seurat_latent = t(SeuratObject::Embeddings(object, "totalvi"))
)
for (name in names(results)) write.csv(t(results[[name]]), paste0(name, ".csv"))
for (metadata in list(SummarizedExperiment::colData(sce), object[[]])) stopifnot(
  identical(levels(metadata$label), c("T", "F", "NA", "007", "a,\\"b\\"")),
  identical(as.character(metadata$label[1:3]), c("T", "F", NA)),
  identical(metadata$flag[1:2], c(TRUE, FALSE)),
  identical(metadata$has_rna[1:2], c(FALSE, TRUE)),
  identical(metadata$age[2], 1.5)
)
"""


@pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")
def test_r_reads_the_values_names_and_types_into_both_classes(mdata, tmp_path):
    rna, protein = mdata["rna"], mdata["prot"]
    protein.var_names = ["HLA-A/B,C", "=1+1", *protein.var_names[2:]]
    protein.X = np.where(np.eye(*protein.shape), np.nan, protein.X)
    protein.layers["denoised"] = protein.X / 3
    mdata = MuData({"prot": protein, "rna": rna[:0:-1].copy()})
    mdata.obsm["X_totalvi"] = latent = np.random.default_rng(0).random((mdata.n_obs, 3))
    codes = np.resize([0, 1, -1, 2, 3, 4], mdata.n_obs)
    mdata.obs["label"] = pd.Categorical.from_codes(codes, ["T", "F", "NA", "007", 'a,"b"'])
    mdata.obs["flag"], mdata.obs["age"] = codes == 0, codes + 0.5
    tv.io.export_for_r(mdata, tmp_path / "export")
    (tmp_path / "test.R").write_text(R_PROGRAM)
    subprocess.run(["Rscript", "test.R"], cwd=tmp_path, check=True)

    expected_rna = to_dense_frame(rna)
    expected_rna.iloc[0] = 0
    expected_tables = {
        "rna": expected_rna,
        "counts": protein.to_df(),
        "denoised": protein.to_df("denoised"),
        "latent": pd.DataFrame(latent, mdata.obs_names),
    }
    for name, expected in expected_tables.items():
        for prefix in ("sce", "seurat"):
            actual = pd.read_csv(tmp_path / f"{prefix}_{name}.csv", index_col=0)
            np.testing.assert_allclose(actual, expected, rtol=1e-6)
            assert list(actual.index) == list(expected.index)
            assert name == "latent" or list(actual.columns) == list(expected.columns)


def test_anndata_gives_the_same_export_and_nothing_is_overwritten(mdata, tmp_path):
    tv.io.export_for_r(mdata, tmp_path / "first")
    tv.io.export_for_r(convert_to_anndata(mdata), tmp_path / "second")
    first, second = (
        pd.read_csv(tmp_path / name / "protein_1.csv.gz") for name in ("first", "second")
    )
    pd.testing.assert_frame_equal(first, second)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tv.io.export_for_r(mdata, tmp_path / "first")


def test_normalized_rna_is_refused_before_writing(mdata, tmp_path):
    mdata["rna"].X = mdata["rna"].X.astype(float).log1p()
    with pytest.raises(ValueError, match="count"):
        tv.io.export_for_r(mdata, tmp_path / "export")
    assert not (tmp_path / "export").exists()
