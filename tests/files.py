"""Writers of small count matrices in the pipelines' file formats."""

import gzip

import h5py
import numpy as np
import pandas as pd
from scipy import io, sparse

GENES = ["CD4", "LYZ", "NA", "MT-CO1", "LYZ"]
ANTIBODIES = ["CD4", "CD19", "IgG1_control", "Hashtag1", "Hashtag2"]
TYPES = ["Gene Expression"] * 5 + ["Antibody Capture"] * 5 + ["CRISPR Guide Capture"]


def make_barcodes(count, seed=0):
    letters = np.random.default_rng(seed).choice(list("ACGT"), (count, 16))
    return ["".join(row) + "-1" for row in letters]


def make_count_table(n_cells=12, seed=0):
    counts = np.random.default_rng(seed).poisson(3, (n_cells, len(TYPES)))
    return pd.DataFrame(counts, make_barcodes(n_cells, seed), [*GENES, *ANTIBODIES, "guide1"])


def write_h5(path, table, types=TYPES, **tags):
    """`tags` are datasets of `matrix/features`, such as `id` or `isotype_control`."""
    matrix = sparse.csr_array(table.to_numpy(np.int32))
    contents = {
        "barcodes": table.index.to_numpy("S"),
        "shape": table.shape[::-1],
        **{name: getattr(matrix, name) for name in ("data", "indices", "indptr")},
        "features/name": table.columns.to_numpy("S"),
        "features/id": np.arange(table.shape[1]).astype("S"),
        "features/feature_type": np.array(types, "S"),
        **{f"features/{key}": np.array(values, "S") for key, values in tags.items()},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in contents.items():
            file[f"matrix/{name}"] = values
    return path


def write_mtx_directory(directory, table, types=TYPES, prefix=""):
    """Without `types`, features have one column, as CITE-seq-Count writes them."""
    directory.mkdir(parents=True, exist_ok=True)
    names = table.columns
    features = (
        [
            f"id\t{feature_name}\t{feature_type}"
            for feature_name, feature_type in zip(names, types, strict=True)
        ]
        if types
        else names
    )
    for name, lines in (("features", features), ("barcodes", table.index)):
        (directory / f"{prefix}{name}.tsv.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    with gzip.open(directory / f"{prefix}matrix.mtx.gz", "wb") as file:
        io.mmwrite(file, sparse.coo_array(table.to_numpy().T), symmetry="general")
    return directory


def write_mtx(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    io.mmwrite(path, sparse.coo_array(table.to_numpy()), symmetry="general")
    return path


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def assert_counts_equal(adata, expected, layer=None):
    assert adata.obs_names.tolist() == expected.index.tolist()
    assert adata.var_names.tolist() == expected.columns.tolist()
    values = adata.layers[layer]
    np.testing.assert_array_equal(values.toarray() if sparse.issparse(values) else values, expected)
