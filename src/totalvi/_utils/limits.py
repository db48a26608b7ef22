"""Size and memory limits, checked before allocation."""

from pathlib import Path

import psutil

_SIZE_LIMITS = {
    "cells": (20_000_000, "Remove empty droplets, or fit a subset."),
    "genes": (200_000, "Select variable genes, and check that cells are the rows."),
    "proteins": (5_000, "Check that the RNA and protein modalities are not swapped."),
    "categories": (2_000, "Group the values, or pass the column as a continuous covariate."),
    "groups": (2_000, "Choose a column of labels, such as clusters."),
    "correlated features": (40_000, "Select a subset with `gene_list`."),
    "stored counts": (2**33, "Read each sample separately."),
    "bytes": (64 * 10**9, "Extract the count matrix, and pass its directory."),
    "characters": (2**25, "Check that the file is a text table, with a line for each row."),
}
_RESULT_SIZE_HINT = (
    "Request fewer cells (`indices`), features (`gene_list`) or samples; "
    "`totalvi.tl.write_denoised` streams denoised expression to disk."
)
_MAX_UNCHECKED_BYTES = 2**27


def check_size(size: int, kind: str, *, location: str) -> None:
    """Raise a `ValueError` if `size` exceeds the limit for `kind`, a key of `_SIZE_LIMITS`."""
    limit, hint = _SIZE_LIMITS[kind]
    if size > limit:
        raise ValueError(f"{location} has {size:,} {kind}; the limit is {limit:,}. {hint}")


def _get_free_memory() -> int:
    """Return the available bytes, within `ulimit -v` and a container's or job's cgroup v2 limit."""
    free_bytes = psutil.virtual_memory().available
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (address_limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            free_bytes = min(free_bytes, address_limit - process.memory_info().vms)
    if (cgroup_file := Path("/proc/self/cgroup")).exists():
        process_cgroup = Path(cgroup_file.read_text().partition("0::/")[2].strip())
        for cgroup in (process_cgroup, *process_cgroup.parents):
            limit_file = Path("/sys/fs/cgroup") / cgroup / "memory.max"
            if limit_file.exists() and (limit := limit_file.read_text().strip()).isdigit():
                free_bytes = min(free_bytes, int(limit) - psutil.Process().memory_info().rss)
    return free_bytes


def check_memory(
    n_values: int, *, location: str = "The result", hint: str = _RESULT_SIZE_HINT
) -> None:
    """Raise a `ValueError` if `n_values` four-byte values exceed the available memory."""
    if 4 * n_values > _MAX_UNCHECKED_BYTES and 4 * n_values > (free_bytes := _get_free_memory()):
        raise ValueError(
            f"{location} would take {4 * n_values / 1e9:,.1f} GB for {n_values:,} values, and "
            f"{free_bytes / 1e9:,.1f} GB of memory is free. {hint}"
        )
