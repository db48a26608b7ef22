"""Plot the README's figure, from `pbmc10k`."""

from pathlib import Path

import matplotlib.pyplot as plt
from common import get_data_path

import totalvi as tv

mdata = tv.io.read(get_data_path("pbmc10k.h5mu"))
mdata["prot"].var_names = mdata["prot"].var_names.str.removesuffix("_TotalSeqB")
model = tv.tl.fit(mdata)
tv.tl.cluster(mdata)
figure, axes = plt.subplots(1, 3, figsize=(14, 4), layout="constrained", width_ratios=[1, 1.5, 1])
tv.pl.embedding(mdata, "leiden", ax=axes[0]).set_title("Clusters of 6,855 blood cells")
tv.pl.markers(model, groupby="leiden", n_proteins=2, n_genes=1, ax=axes[1])
tv.pl.distributions(model, "CD14", groupby="leiden", ax=axes[2]).set_title(
    "CD14 without background"
)
figure.savefig(Path(__file__).parents[1] / "docs" / "_static" / "pbmc10k.png", dpi=90)
