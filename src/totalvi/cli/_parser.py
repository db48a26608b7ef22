"""The argument parser of the `totalvi` command."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import totalvi as tv

EXIT_USAGE = 2
FILTER_OPTIONS = {
    "--min-genes": "minimum number of detected genes",
    "--max-pct-mito": "maximum mitochondrial percentage",
    "--min-protein-counts": "minimum total protein count",
    "--max-protein-counts": "maximum total protein count",
    "--min-proteins": "minimum number of detected proteins",
}
"""The cell filter thresholds: a description for each option."""


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_USAGE, f"totalvi: {message}. See `{self.prog} --help`.\n")


def _create_number_type(
    minimum: float, convert: Callable[[str], float] = int
) -> Callable[[str], float]:
    """Return an argparse `type` that accepts a number in [`minimum`, 2**32)."""

    def parse_number(text: str) -> float:
        if not minimum <= convert(text) < 2**32:
            raise argparse.ArgumentTypeError(f"must be in [{minimum:g}, 2**32), got {text}")
        return convert(text)

    parse_number.__name__ = "number"  # argparse prints it: "invalid number value".
    return parse_number


def _add_common_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="the output directory")
    add("--overwrite", action="store_true", help="replace existing results in DIR")
    add("--quiet", action="store_true", help="suppress progress output")
    add("--traceback", action="store_true", help="print the traceback of an error")
    add = parser.add_argument_group("cell filters (default: automatic thresholds)").add_argument
    for flag, description in FILTER_OPTIONS.items():
        add(
            flag,
            type=_create_number_type(0, float),
            metavar="N",
            help=f"the {description} in a cell",
        )
    add("--no-filter", action="store_true", help="keep all cells")
    add(
        "--remove-doublets", action="store_true", help="use Scrublet; requires the extra 'doublets'"
    )
    add = parser.add_argument_group("study design").add_argument
    add(
        "--metadata",
        type=Path,
        metavar="FILE",
        help="a text or .xlsx table to add to obs, with a row for each sample or barcode",
    )
    add("--condition-key", metavar="KEY", help="the column of conditions to compare")
    add("--donor-key", metavar="KEY", help="the column of donors, which are the replicates")
    add("--case", nargs="+", metavar="NAME", help="the conditions to test (default: all others)")
    add("--control", metavar="NAME", help="the control (default: one named like 'healthy')")
    add("--covariate-keys", nargs="+", metavar="KEY", help="columns to adjust the tests for")
    add("--groupby", metavar="KEY", help="the column of cell types (default: the new clusters)")
    add = parser.add_argument_group("analysis").add_argument
    add(
        "--batch-key",
        metavar="KEY",
        help="the obs column of batch labels (default: each INPUT, split by any columns "
        "'sample' and 'batch')",
    )
    add(
        "--n-top-genes",
        type=_create_number_type(1),
        default=4_000,
        metavar="N",
        help="the number of variable genes to model (default: %(default)s)",
    )
    add(
        "--max-epochs",
        type=_create_number_type(1),
        metavar="N",
        help="the number of training epochs (default: derived from the number of cells)",
    )
    add(
        "--resolution",
        type=_create_number_type(0.01, float),
        default=0.5,
        metavar="R",
        help="the Leiden resolution; higher gives more clusters (default: %(default)s)",
    )
    add("--accelerator", choices=["auto", "cpu", "gpu"], default="auto", help="the training device")
    add(
        "--seed",
        type=_create_number_type(0),
        default=0,
        help="the random seed (default: %(default)s)",
    )


def create_parser() -> argparse.ArgumentParser:
    """Return the parser for the subcommands `run` and `demo`."""
    parser = _ArgumentParser(prog="totalvi", description="Model CITE-seq data with totalVI.")
    parser.add_argument("--version", action="version", version=tv.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)

    summary = "filter, fit, cluster, denoise and impute samples, and write a report"
    run_parser = subparsers.add_parser("run", help=summary, description=summary)
    add = run_parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="a Cell Ranger .h5 or output directory; a BD Rhapsody CSV or directory; a kallisto, "
        "alevin-fry or Parse directory; a tar or zip archive of a matrix; an .h5mu, .h5ad or zarr; "
        "or a text or .xlsx table of RNA counts. Each INPUT is a batch, or several if it holds "
        "several libraries or sample tags",
    )
    add(
        "--protein",
        nargs="+",
        action="extend",
        type=Path,
        metavar="FILE",
        help="for each INPUT, its antibody counts, if in a separate file; otherwise -",
    )
    add("--names", nargs="+", metavar="NAME", help="for each INPUT, its sample name")
    add("--reference", type=Path, metavar="DIRECTORY", help="a saved model to map the inputs onto")
    add("--labels-key", metavar="KEY", help="a column of cell types for the model to learn")
    add("--rna-layer", metavar="KEY", help="the layer with the RNA counts, if not X")
    add("--protein-layer", metavar="KEY", help="the layer with the protein counts, if not X")
    add(
        "--demultiplex",
        nargs="*",
        metavar="HASHTAG",
        help="keep only cells with one of these hashtags (default: all detected), and label them",
    )
    _add_common_arguments(run_parser)

    summary = "run the same pipeline on simulated data"
    demo_parser = subparsers.add_parser("demo", help=summary, description=summary)
    demo_parser.add_argument(
        "--cells",
        type=int,
        default=3_000,
        help="the number of cells to simulate (default: %(default)s)",
    )
    demo_parser.set_defaults(
        inputs=[],
        protein=None,
        names=["simulated cells"],
        demultiplex=None,
        reference=None,
        labels_key=None,
    )
    _add_common_arguments(demo_parser)
    return parser
