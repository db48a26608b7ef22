import gzip

import pandas as pd
import pytest
from files import assert_counts_equal, make_count_table, write_lines, write_mtx, write_mtx_directory

import totalvi as tv

GENES = ["ACTB", "LYZ", "NKG7", "VIM"]
GENE_IDS = [f"ENSG{index}" for index in range(4)]
SQUARE_COUNTS = make_count_table(4).iloc[:, :4].set_axis(GENES, axis=1)


@pytest.mark.parametrize("name", ["cells_x_genes.mtx", "cells_x_genes.total.mtx"])
def test_square_bustools_matrix_has_cells_in_rows(name, tmp_path):
    write_mtx(tmp_path / name, SQUARE_COUNTS)
    write_lines(tmp_path / "cells_x_genes.barcodes.txt", SQUARE_COUNTS.index)
    write_lines(tmp_path / "cells_x_genes.genes.txt", GENE_IDS)
    assert_counts_equal(tv.io.read(tmp_path)["rna"], SQUARE_COUNTS.set_axis(GENE_IDS, axis=1))
    write_lines(tmp_path / "cells_x_genes.genes.names.txt", ["ACTB", "", "NKG7", "VIM"])
    assert_counts_equal(
        tv.io.read(tmp_path)["rna"], SQUARE_COUNTS.rename(columns={"LYZ": GENE_IDS[1]})
    )


def test_square_cellranger_matrix_has_cells_in_columns(tmp_path):
    write_mtx_directory(tmp_path, SQUARE_COUNTS, ["Gene Expression"] * 4)
    assert_counts_equal(tv.io.read(tmp_path)["rna"], SQUARE_COUNTS)


@pytest.mark.parametrize("suffixes", [[""], ["", "-U", "-A"]])
def test_alevin_fry_sums_splicing_states(suffixes, tmp_path):
    table = pd.concat([SQUARE_COUNTS.add_suffix(suffix) for suffix in suffixes], axis=1)
    directory = write_mtx(tmp_path / "alevin" / "quants_mat.mtx", table).parent
    write_lines(directory / "quants_mat_rows.txt", table.index)
    write_lines(directory / "quants_mat_cols.txt", table.columns)
    assert_counts_equal(tv.io.read(tmp_path)["rna"], len(suffixes) * SQUARE_COUNTS)


@pytest.mark.parametrize("name", ["count_matrix.mtx", "DGE.mtx"])
def test_parse_matrix_has_gene_names_and_samples(name, tmp_path):
    write_mtx(tmp_path / name, SQUARE_COUNTS)
    pd.DataFrame({"gene_id": GENE_IDS, "gene_name": GENES}).to_csv(tmp_path / "all_genes.csv")
    cells = pd.DataFrame({"bc_wells": SQUARE_COUNTS.index, "sample": list("abba")})
    cells.to_csv(tmp_path / "cell_metadata.csv")
    mdata = tv.io.read(tmp_path)
    assert_counts_equal(mdata["rna"], SQUARE_COUNTS)
    assert mdata.obs["sample"].tolist() == list("abba")


def test_read_distinguishes_uncompressed_gz_from_bad_checksum(tmp_path):
    path = write_mtx_directory(tmp_path, make_count_table()) / "matrix.mtx.gz"
    compressed = path.read_bytes()
    path.write_bytes(gzip.decompress(compressed))
    with pytest.raises(ValueError, match=r"not compressed.*Rename it without `\.gz`"):
        tv.io.read(tmp_path)
    path.write_bytes(compressed[:-8] + bytes(4) + compressed[-4:])
    with pytest.raises(ValueError, match="truncated or corrupt"):
        tv.io.read(tmp_path)
