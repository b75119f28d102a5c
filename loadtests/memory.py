"""A process's resident memory, sampled from a thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def sample_rss_megabytes(pid: int, interval_seconds: float) -> Iterator[list[float]]:
    """Yield a list that gains one sample every `interval_seconds`. The first is taken before the block starts."""
    process, stop_event = psutil.Process(pid), threading.Event()
    samples = [process.memory_info().rss / 1e6]

    def collect_samples() -> None:
        with suppress(psutil.NoSuchProcess):  # the failing requests report it
            while not stop_event.wait(interval_seconds):
                samples.append(process.memory_info().rss / 1e6)

    thread = threading.Thread(target=collect_samples)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()
