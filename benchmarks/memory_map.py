"""Time and memory of a fit on a memory map, at 0.4 GB and at 4 GB. Linux only."""

import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import jaxpca
from benchmarks.data import generate_decaying
from benchmarks.timing import describe_hardware, time_once

D, CHUNK_SIZE = 256, 50_000


def get_anonymous_megabytes():
    """Resident memory, without the file's pages, which the kernel drops when it needs to."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1000


def measure_peak_memory(function):
    samples, worker = [get_anonymous_megabytes()], threading.Thread(target=function)
    worker.start()
    while worker.is_alive():
        samples.append(get_anonymous_megabytes())
        time.sleep(0.01)
    return max(samples) - samples[0]


def main():
    print(
        f"{describe_hardware()}\n\n| dtype | rows | GB | seconds | extra MB, compiling included |"
    )
    print("|---" * 5 + "|")
    for dtype, gigabytes in [("float32", 0.4), ("float32", 4), ("float64", 0.4), ("float64", 4)]:
        n = CHUNK_SIZE * round(gigabytes * 1e9 / (CHUNK_SIZE * D * np.dtype(dtype).itemsize))
        with tempfile.TemporaryDirectory() as directory:
            x = np.lib.format.open_memmap(Path(directory, "x.npy"), "w+", dtype, (n, D))
            x.reshape(-1, CHUNK_SIZE, D)[:] = generate_decaying(CHUNK_SIZE, D)
            x.flush()
            peak = measure_peak_memory(lambda x=x: jaxpca.fit(x, 10))
            seconds = time_once(lambda x=x: jaxpca.fit(x, 10))[0]
            print(f"| {dtype} | {n:,} | {x.nbytes / 1e9:.1f} | {seconds:.2f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
