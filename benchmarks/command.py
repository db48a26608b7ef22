"""Time `totalvi run` and `totalvi demo`, imports included, with cold and warm caches.

With `--cells N`, measure the time and peak memory of `totalvi run` on N simulated cells in 20 files
instead. Other arguments, such as `--max-epochs 1`, are passed to the command.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import get_data_path, print_machine, print_row, run_in_subprocess, time_call

import totalvi as tv

FILE_COUNT = 20


def write_samples(directory: Path, cell_count: int) -> list[Path]:
    """Simulate 2,000 genes and 100 proteins, and write each batch to a file in `directory`."""
    mdata = tv.datasets.simulate(cell_count, 2_000, 100, cell_types=12, n_batches=FILE_COUNT)
    for key in ("true_signal", "true_background"):  # Measured data has no such layers.
        del mdata["prot"].layers[key]
    paths = []
    for name, rows in mdata["rna"].obs.groupby("batch").indices.items():
        paths.append(directory / f"{name}.h5mu")
        mdata[rows].copy().write(paths[-1])
    return paths


def measure_large_run(cell_count: int, options: list[str]) -> None:
    """Print the duration and the peak RSS, sampled every 20 ms, of one `totalvi run`."""
    with tempfile.TemporaryDirectory() as directory:
        paths = run_in_subprocess(write_samples, Path(directory), cell_count)
        command = [sys.executable, "-m", "totalvi", "run", *paths, "--out", f"{directory}/out"]
        start_time, peak_rss = time.perf_counter(), 0
        with psutil.Popen([*command, *options]) as process:
            while process.poll() is None:
                peak_rss = max(peak_rss, process.memory_info().rss)
                time.sleep(0.02)
        if process.returncode:
            sys.exit(f"`totalvi run` exited with status {process.returncode}.")
        label = f"{cell_count:,} cells in {len(paths)} files"
        print_row(f"{label}, s", time.perf_counter() - start_time)
        print_row(f"{label}, peak GB", peak_rss / 1e9)


def measure_small_runs() -> None:
    """Print the duration of the command on two public files, and of the demo."""
    small_path, large_path = (
        get_data_path("formats/cellranger6_pbmc1k.h5"),
        get_data_path("reap48.h5mu"),
    )
    runs = {
        f"{small_path.name}, cold": ["run", small_path],
        small_path.name: ["run", small_path],
        large_path.name: ["run", large_path],
        "demo": ["demo"],
    }
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": f"{directory}/cache"}
        for index, (name, arguments) in enumerate(runs.items()):
            command = [
                sys.executable,
                "-m",
                "totalvi",
                *arguments,
                "--out",
                f"{directory}/{index}",
                "--quiet",
            ]
            print_row(
                f"{name}, s", time_call(subprocess.run, command, check=True, env=environment)[0]
            )


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, metavar="N", help="the number of cells to simulate")
    arguments, options = parser.parse_known_args()
    if options and arguments.cells is None:
        parser.error(f"{options} requires --cells")
    print_machine()
    if arguments.cells is None:
        measure_small_runs()
    else:
        measure_large_run(arguments.cells, options)


if __name__ == "__main__":
    main()
