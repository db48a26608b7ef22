"""The `totalvi` command."""

import argparse
import atexit
import gc
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

from totalvi._utils.files import check_not_input
from totalvi._utils.hints import IS_COMMAND_LINE
from totalvi.cli._parser import FILTER_OPTIONS, create_parser
from totalvi.cli._work_directory import WorkDirectory

EXIT_FAILURE, EXIT_INTERRUPTED = 1, 130
_OUTPUT_FILES = {
    "model": "model/model.npz",
    "settings": "settings.json",
    "report": "report.html",
    "cells": "cells.csv",
    "cell_types": "cell_types.csv",
    "markers": "markers.csv",
    "antibodies": "antibody_qc.csv",
    "denoised": "denoised_proteins.csv",
    "conditions": "conditions.csv",
    "abundance": "abundance.csv",
}
# Names that a pipeline gives to the files and directories of every sample.
_GENERIC_NAME = re.compile(
    r"(per_sample_)?outs?|count|matrix|sample|.*(feature|gene)_bc_matri\w+"  # Cell Ranger
    r"|counts_(un)?filtered|cells_x_(genes|features)"  # kallisto and bustools
    r"|af_quant|alevin|quants_mat"  # alevin-fry
    r"|DGE(_(un)?filtered)?|count_matrix|all-(sample|well)",  # Parse
    re.IGNORECASE,
)
_PIPELINE_SUFFIX = re.compile(
    r"_((sample_)?(filtered|raw)_feat|(RSEC|DBEC)_MolsPerCell).*", re.IGNORECASE
)
_EXTENSIONS = re.compile(
    r"(\.(gz|bz2|xz|tar|tgz|zip|h5|h5ad|h5mu|zarr|mtx|csv|tsv|txt|xlsx))+$", re.IGNORECASE
)


def _infer_sample_names(inputs: list[Path]) -> list[str]:
    """Return each input's file name, prefixed with enough parent directories to be unique."""
    path_components = [
        [
            name
            for component in Path(os.path.normpath(path.absolute())).parts[1:]
            if (name := _PIPELINE_SUFFIX.sub("", _EXTENSIONS.sub("", component)))
            and not _GENERIC_NAME.fullmatch(name)
        ]
        for path in inputs
    ]
    for depth in range(1, max(map(len, path_components)) + 1):
        names = ["-".join(components[-depth:]) for components in path_components]
        if len(set(names)) == len(names):
            return names
    return [f"sample{index + 1}" for index in range(len(inputs))]


def _get_filter_thresholds(arguments: argparse.Namespace) -> dict[str, float | None]:
    """Return the arguments of `filter_cells` that override its automatic thresholds."""
    thresholds = {}
    for flag in FILTER_OPTIONS:
        name = flag[2:].replace("-", "_")
        if (threshold := getattr(arguments, name)) is not None and arguments.no_filter:
            raise ValueError(
                f"--no-filter conflicts with {flag} {threshold:g}. Pass only one of them."
            )
        if threshold is not None or arguments.no_filter:
            thresholds[name] = threshold
    return (thresholds | {"min_counts": None}) if arguments.no_filter else thresholds


def _get_input_paths(arguments: argparse.Namespace) -> list[Path]:
    paths = [*arguments.inputs, *(arguments.protein or ()), arguments.metadata, arguments.reference]
    return [path for path in paths if path is not None and str(path) != "-"]


def _check_arguments(
    arguments: argparse.Namespace, outputs: dict[str, Path], resumed_model: Path | None
) -> None:
    """Validate the input and output paths before the slow imports, and set default names.

    `resumed_model` is the file that an unfinished run of this command saved, and may be replaced.
    """
    inputs, output_directory = arguments.inputs, arguments.out
    if arguments.command == "run":
        arguments.names = arguments.names or _infer_sample_names(inputs)
        for flag, values in (("--protein", arguments.protein), ("--names", arguments.names)):
            explicit_values = [value for value in values or () if str(value) != "-"]
            if values and (
                len(values) != len(inputs) or len(set(explicit_values)) < len(explicit_values)
            ):
                raise ValueError(
                    f"{flag} requires {len(inputs)} distinct values, one for each INPUT, "
                    f"got {list(map(str, values))}."
                )
    if arguments.condition_key is not None and arguments.donor_key is None:
        raise ValueError("--condition-key requires --donor-key, the column of the replicates.")
    if arguments.reference is not None and arguments.labels_key is not None:
        raise ValueError("--labels-key conflicts with --reference, whose own labels are used.")
    for name in ("case", "control", "covariate_keys"):
        if getattr(arguments, name) is not None and arguments.condition_key is None:
            raise ValueError(f"--{name.replace('_', '-')} requires --condition-key.")
    input_paths = _get_input_paths(arguments)
    for path in input_paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist. Check the path.")
    for first, second in combinations(inputs, 2):
        if first.samefile(second):
            raise ValueError(f"INPUT {second} duplicates {first}. Pass each sample once.")
    output_paths = [path for path in outputs.values() if path.resolve() != resumed_model]
    for path in output_paths:
        check_not_input(path, input_paths, argument="--out")
    for path in output_paths:
        if path.is_dir():
            raise FileExistsError(f"{path} is a directory. Move it, or choose another --out.")
        if path.parent.is_file():
            raise FileExistsError(f"{path.parent} is a file. Move it, or choose another --out.")
        if path.exists() and not arguments.overwrite:
            raise FileExistsError(
                f"{path} already exists. Pass --overwrite, or choose another --out."
            )
    existing_directory = next(
        directory
        for directory in (output_directory, *output_directory.absolute().parents)
        if directory.exists()
    )
    try:
        tempfile.TemporaryFile(dir=existing_directory).close()
    except OSError as error:
        raise OSError(
            f"Cannot write in {existing_directory}: {error.strerror}. Choose another --out."
        ) from error


def _format_error(error: Exception) -> str:
    """Return the message on one line, with the type of an unexpected exception."""
    message = " ".join(str(error).split())
    is_expected = isinstance(error, OSError | ValueError | FloatingPointError | ImportError)
    return (
        message
        if is_expected
        else f"{type(error).__name__}: {message} (pass --traceback for details)"
    )


@contextmanager
def _exempt_from_garbage_collection() -> Iterator[None]:
    """Exclude the objects of imports, which the collector would scan for seconds in total."""
    if "torch" in sys.modules:  # The caller is another program, with objects of its own.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Otherwise extension modules report leaks at exit.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    arguments = create_parser().parse_args(argv)
    data_file = "demo.h5mu" if arguments.command == "demo" else "results.h5mu"
    outputs = {
        key: arguments.out / name for key, name in (_OUTPUT_FILES | {"data": data_file}).items()
    }
    logger, handler = logging.getLogger("totalvi"), logging.StreamHandler(sys.stdout)
    handler.setLevel(logging.ERROR if arguments.quiet else logging.INFO)
    logger.addHandler(handler)
    pipeline, interface_token = None, IS_COMMAND_LINE.set(True)
    try:
        thresholds = _get_filter_thresholds(arguments)
        input_paths = _get_input_paths(arguments)
        work_directory = WorkDirectory(arguments, input_paths, outputs.values())
        _check_arguments(arguments, outputs, work_directory.find_model())
        with _exempt_from_garbage_collection():
            from totalvi.cli._pipeline import Pipeline

        pipeline = Pipeline(arguments, thresholds, input_paths, outputs, work_directory)
        pipeline.write_results(*pipeline.fit_model())
    except (Exception, KeyboardInterrupt) as error:
        if pipeline is not None:
            pipeline.work_directory.remove_if_unused()
        if arguments.traceback:
            raise
        message = _format_error(error) if isinstance(error, Exception) else "Interrupted."
        model_directory = pipeline and pipeline.model_directory
        model_hint = f" The fitted model is in {model_directory}." if model_directory else ""
        print(f"totalvi: {message}{model_hint}", file=sys.stderr)
        return EXIT_FAILURE if isinstance(error, Exception) else EXIT_INTERRUPTED
    finally:
        logger.removeHandler(handler)
        IS_COMMAND_LINE.reset(interface_token)
    return 0
