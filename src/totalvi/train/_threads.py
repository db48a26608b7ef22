"""The CPU threads of a fit, on large and on shared machines."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import Callback

_MAX_THREADS = 8
_MEASUREMENT_SECONDS, _THROTTLE_SECONDS = 0.2, 10
_MIN_CPU_FRACTION = 0.7
_PARALLEL_TENSOR_SIZE = 1 << 20


@contextmanager
def limit_threads() -> Iterator[None]:
    """Cap PyTorch's threads, unless the user set them; a step's operations are small."""
    thread_count = torch.get_num_threads()
    if thread_count <= _MAX_THREADS or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    torch.set_num_threads(_MAX_THREADS)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


class SpinThrottle(Callback):
    """Stop the OpenMP threads from busy-waiting while other processes compete for their cores.

    Busy-waiting makes a step faster on idle cores, and many times slower on shared ones. GNU OpenMP
    shortens it while a process has more threads than CPUs (see ``GOMP_SPINCOUNT``), so this holds
    a second, idle team of threads. Unlike a change of the thread count, that affects no result.
    """

    def __init__(self) -> None:
        self._start_times = time.perf_counter(), time.thread_time()
        self._thread, self._stop_event = threading.Thread(), threading.Event()

    def _hold_idle_team(self) -> None:
        torch.ones(_PARALLEL_TENSOR_SIZE)
        self._stop_event.wait(_THROTTLE_SECONDS)

    def on_train_start(self, *_: object) -> None:
        """Start the first measurement."""
        self._start_times = time.perf_counter(), time.thread_time()

    def on_train_batch_end(self, *_: object) -> None:
        """Throttle if this thread has had too little CPU time since the last measurement."""
        times = time.perf_counter(), time.thread_time()
        wall_time, cpu_time = times[0] - self._start_times[0], times[1] - self._start_times[1]
        if self._thread.is_alive():
            self._start_times = times
        elif wall_time > _MEASUREMENT_SECONDS:
            self._start_times = times
            if cpu_time < _MIN_CPU_FRACTION * wall_time:
                self._thread = threading.Thread(target=self._hold_idle_team, daemon=True)
                self._thread.start()

    def close(self) -> None:
        """Release the idle team."""
        self._stop_event.set()
        if self._thread.is_alive():
            self._thread.join()
