import csv
import gzip
import tarfile
import tracemalloc

import mudata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from files import (
    TYPES,
    assert_counts_equal,
    make_barcodes,
    make_count_table,
    write_h5,
    write_mtx_directory,
)
from hypothesis import given
from hypothesis import strategies as st
from mudata import MuData

import totalvi as tv

COUNTS = make_count_table()
RNA = COUNTS.iloc[:, :5].set_axis(["CD4", "LYZ", "NA", "MT-CO1", "LYZ-1"], axis=1)
PROTEIN = COUNTS.iloc[:, 5:8]


def write_text(path, text):
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


def write_tar(directory):
    write_mtx_directory(directory / "packed" / "filtered_feature_bc_matrix", COUNTS)
    (directory / "packed" / "filtered_feature_bc_matrix" / "._matrix.mtx.gz").write_text("Mac")
    with tarfile.open(directory / "sample.tar.gz", "w:gz") as archive:
        archive.add(directory / "packed", "sample")
    return directory / "sample.tar.gz"


def write_outs(directory):
    write_mtx_directory(directory / "outs" / "filtered_feature_bc_matrix", COUNTS)
    return write_h5(directory / "outs" / "filtered_feature_bc_matrix.h5", COUNTS).parent


def save_container(data, path):
    (data.write_zarr if path.suffix == ".zarr" else data.write)(path)
    return path


def make_mixed_anndata():
    with pytest.warns(UserWarning, match="not unique"):
        return AnnData(
            COUNTS.to_numpy(), COUNTS[[]], pd.DataFrame({"feature_types": TYPES}, COUNTS.columns)
        )


def make_obsm_anndata():
    return AnnData(RNA, obsm={"protein_expression": COUNTS.iloc[:, 5:10]})


def make_split_mudata():
    return MuData({"RNA": AnnData(RNA), "ADT": AnnData(COUNTS.iloc[:, 5:10])})


SOURCE_WRITERS = {
    "h5": lambda directory: write_h5(directory / "sample.h5", COUNTS),
    "directory": lambda directory: write_mtx_directory(directory, COUNTS),
    "GEO": lambda directory: (
        write_mtx_directory(directory, COUNTS, prefix="GSM1_") / "GSM1_matrix.mtx.gz"
    ),
    "outs": write_outs,
    "tar": write_tar,
    "h5ad by type": lambda directory: save_container(make_mixed_anndata(), directory / "a.h5ad"),
    "h5ad obsm": lambda directory: save_container(make_obsm_anndata(), directory / "a.h5ad"),
    "h5mu": lambda directory: save_container(make_split_mudata(), directory / "a.h5mu"),
    "h5mu by type": lambda directory: save_container(
        MuData({"rna": make_mixed_anndata()}), directory / "a.h5mu"
    ),
    "zarr": lambda directory: save_container(make_split_mudata(), directory / "a.zarr"),
}


@pytest.mark.filterwarnings("ignore:.*(zarr|Zarr|Consolidated|not unique|Duplicated)")
@pytest.mark.parametrize("source", SOURCE_WRITERS)
def test_read_returns_same_modalities_for_every_format(source, tmp_path):
    mdata = tv.io.read(SOURCE_WRITERS[source](tmp_path))
    assert list(mdata.mod) == ["rna", "prot", "hto"]
    assert_counts_equal(mdata["rna"], RNA)
    assert_counts_equal(mdata["prot"], PROTEIN)
    assert_counts_equal(mdata["hto"], COUNTS.iloc[:, 8:10])
    assert mdata["prot"].var["isotype_control"].tolist() == [False, False, True]
    assert "empty_droplets" not in mdata.uns


@given(
    separator=st.sampled_from("\t,; "),
    title=st.sampled_from(
        ["", "My counts\n", "# made 2020\n\n", "Counts of run 7{0}{0}{0}\n{0}{0}\n"]
    ),
    newline=st.sampled_from(["\n", "\r\n"]),
    suffix=st.sampled_from([".txt", ".CSV", ".tsv.gz"]),
    flags=st.tuples(*[st.booleans()] * 7),
)
def test_read_parses_table_dialects(tmp_path_factory, separator, title, newline, suffix, flags):
    transpose_rna, transpose_protein, has_corner, is_quoted, has_decimals, has_bom, is_padded = (
        flags
    )
    directory = tmp_path_factory.mktemp("tables")

    def write_table(table, name, transpose):
        text = (
            (table.T if transpose else table)
            .astype(float if has_decimals else int)
            .to_csv(
                sep=separator,
                index_label="" if has_corner else False,
                quoting=csv.QUOTE_ALL if is_quoted or separator == " " else csv.QUOTE_MINIMAL,
                decimal="," if separator == ";" else ".",
                lineterminator="\n",
            )
        )
        text = text.replace("\n", separator * (is_padded and separator != " ") + "\n")
        text = "\ufeff" * has_bom + title.format(separator) * (separator != " ") + text + "\n"
        return write_text(directory / (name + suffix), text.replace("\n", newline))

    reversed_protein = PROTEIN[::-1].rename(index=lambda name: name.removesuffix("-1"))
    mdata = tv.io.read(
        write_table(RNA, "rna", transpose_rna),
        protein=write_table(reversed_protein, "adt", transpose_protein),
    )
    assert_counts_equal(mdata["rna"], RNA)
    assert_counts_equal(mdata["prot"], PROTEIN)


def test_read_joins_files_by_barcode_and_name(tmp_path, caplog):
    rna = write_text(tmp_path / "rna.csv", RNA.T.to_csv())
    unmatched_counts = pd.DataFrame(7, make_barcodes(30, seed=5), PROTEIN.columns)
    counts_with_unmapped = pd.concat([PROTEIN[:5], unmatched_counts]).assign(unmapped=3)
    write_mtx_directory(tmp_path / "counted" / "umi_count", counts_with_unmapped, None)
    write_mtx_directory(tmp_path / "counted" / "read_count", 9 * counts_with_unmapped, None)
    second_path = write_text(tmp_path / "adt.csv", PROTEIN.iloc[5:10, :0:-1].T.to_csv())
    mdata = tv.io.read(rna, protein=[tmp_path / "counted", second_path])
    expected = PROTEIN[:10].astype(float)
    expected.iloc[5:, 0] = np.nan
    assert_counts_equal(mdata["prot"], expected)
    assert_counts_equal(mdata["rna"], RNA)
    assert "has 5 of the RNA's 12 barcodes. Dropped its 30 other" in caplog.text


def test_read_treats_blanks_as_unmeasured_and_drops_empty_column(tmp_path):
    protein = PROTEIN.astype(float)
    protein.iloc[0] = np.nan
    text = protein.assign(**{"": "", "nCount_ADT": 9}).iloc[:, [0, 3, 1, 2, 4]].to_csv()
    assert_counts_equal(tv.io.read(write_text(tmp_path / "adt.csv", text))["prot"], protein)


def test_read_parses_bd_rhapsody_and_leading_row_numbers(tmp_path):
    text = "####\n## BD\n####\nCell_Index,CD19|Cd19|AMM2007|pAbO,Ada,Cd19\n72,4,0,1\n47,9,2,0\n"
    mdata = tv.io.read(write_text(tmp_path / "MolsPerCell.csv", text))
    assert_counts_equal(
        mdata["prot"], pd.DataFrame({"CD19|Cd19|AMM2007|pAbO": [4, 9]}, ["72", "47"])
    )
    assert_counts_equal(mdata["rna"], pd.DataFrame({"Ada": [0, 2], "Cd19": [1, 0]}, ["72", "47"]))
    assert_counts_equal(
        tv.io.read(write_text(tmp_path / "rna.csv", RNA.T.reset_index().to_csv()))["rna"], RNA
    )


def test_read_selects_empty_droplets_from_raw_matrix(tmp_path):
    rng, cells = np.random.default_rng(0), 100 * make_count_table(60) + 100
    ambient = np.array([4, 4, 4, 4, 4, 80, 20, 5, 3, 3, 0])
    empty, error_barcodes = (
        pd.DataFrame(
            rng.poisson(fraction * ambient, (row_count, 11)),
            make_barcodes(row_count, seed=row_count),
            cells.columns,
        )
        for fraction, row_count in ((1, 300), (0.01, 2_000))
    )
    write_h5(tmp_path / "filtered_feature_bc_matrix.h5", cells)
    raw = write_h5(tmp_path / "raw_feature_bc_matrix.h5", pd.concat([cells, empty, error_barcodes]))
    mdata, raw_mdata = tv.io.read(tmp_path), tv.io.read(raw)
    assert (mdata.n_obs, raw_mdata.n_obs) == (60, 2_360)
    droplets = mudata.read_h5mu(save_container(mdata, tmp_path / "a.h5mu")).uns["empty_droplets"]
    assert_counts_equal(droplets, empty.iloc[:, 5:8])
    for ambient_argument in (droplets, raw_mdata):
        tv.TOTALVI.setup_mudata(mdata, ambient=ambient_argument)
        levels = tv.TOTALVI(mdata).setup.ambient[""]
        np.testing.assert_allclose(list(levels.values()), ambient[5:8], rtol=0.05)
    tv.pp.filter_cells(raw_mdata, max_pct_mito=None)
    assert raw_mdata.obs_names.equals(mdata.obs_names)


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text[:-8], r"Line 6 has \d+ values, but the header names 12"),
        (lambda text: text.replace("\nNA,", "\nNA,x"), r"Line 4, column .* is not a number"),
        (lambda text: text.replace("\nNA,", "\nNA,1.2"), "Line 4.* is not a count"),
        (lambda text: text.replace(",", ";").replace("\nNA;", "\nNA;1,00"), "thousands"),
        (lambda text: text.replace(",3,", ",,"), "empty or NA counts of the gene"),
        (lambda text: text.split("\n", 1)[1], "has no header"),
        (lambda text: text.replace(RNA.index[1], RNA.index[0]), "has duplicate barcodes: '"),
        (lambda text: text.replace("\nNA,", "\nNA,1.00"), "thousands"),
        (
            lambda text: text.replace("\n", "\n" + ",UMIs" * 12 + "\n", 1),
            "could both be the header",
        ),
        (lambda text: ",".join(RNA.index[:3]) + "\n1,2,3\n4,5,6\n", "rows have no names"),
        (lambda text: "", "not a table of counts"),
        (lambda text: ",a,b\nc,1,2\nd,3,4\n", "Cannot infer whether the rows"),
    ],
)
def test_read_rejects_invalid_table_with_cause(corrupt_text, message, tmp_path):
    with pytest.raises(ValueError, match=f"rna.csv.*{message}"):
        tv.io.read(write_text(tmp_path / "rna.csv", corrupt_text(RNA.T.to_csv())))


@pytest.mark.parametrize("source", ["h5", "GEO", "tar", "h5mu"])
def test_read_rejects_truncated_file(source, tmp_path):
    path = SOURCE_WRITERS[source](tmp_path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match="truncated or corrupt"):
        tv.io.read(path)


def test_read_rejects_invalid_file_pairs_and_directories(tmp_path):
    rna = write_text(tmp_path / "rna.csv", RNA.T.to_csv())
    adt = write_text(tmp_path / "adt.csv", PROTEIN.T.to_csv())
    other_run = write_text(tmp_path / "other.csv", PROTEIN.T.to_csv().replace("-1", "-2"))
    hashtag_directory = write_mtx_directory(tmp_path / "a", COUNTS.iloc[:, 8:10], TYPES[8:10])
    write_mtx_directory(tmp_path / "b", COUNTS)
    (tmp_path / "wide.txt").write_bytes(RNA.to_csv().encode("utf-16"))
    for path, protein, message in [
        (rna, other_run, "no barcodes in common"),
        (adt, rna, "has no genes: it contains 3 antibodies"),
        (hashtag_directory, None, "contains 2 hashtags"),
        (tmp_path, None, "several matrices"),
        (tmp_path / "wide.txt", None, "not UTF-8"),
    ]:
        with pytest.raises(ValueError, match=message):
            tv.io.read(path, protein=protein)


def test_read_does_not_densify_large_table(tmp_path, monkeypatch):
    monkeypatch.setattr("totalvi.io.formats._text._CHUNK_SIZE", 2**14)
    rows = "".join(f"gene{index},1{',0' * 999}\n" for index in range(4_000))
    path = write_text(tmp_path / "rna.csv", f"gene,{','.join(make_barcodes(1_000))}\n{rows}")
    tracemalloc.start()
    total = tv.io.read(path)["rna"].X.sum()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 4_000
    assert peak < 4_000 * 1_000


@pytest.mark.parametrize(
    ("name", "expected_shapes"),
    [
        ("cellranger6_pbmc1k.h5", {"rna": (892, 36_601), "prot": (892, 10)}),
        ("cellranger3_pbmc_subset.tar.gz", {"rna": (1_024, 100), "prot": (1_024, 17)}),
        ("bd_rhapsody", {"rna": (99, 462), "prot": (99, 5)}),
        ("cite_seq_count", {"prot": (11_663, 260)}),
        ("mtx_crispr_no_antibodies", {"rna": (242, 100)}),
        ("reap_tables/GSM2685244_protein_3_PBMCs_matrix.txt.gz", {"prot": (4_330, 48)}),
    ],
)
def test_read_returns_expected_shapes_for_public_files(name, expected_shapes, public_directory):
    mdata = tv.io.read(public_directory / "formats" / name)
    assert {key: adata.shape for key, adata in mdata.mod.items()} == expected_shapes
