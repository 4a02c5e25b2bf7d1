"""Interleaved, warm timings with results waited for."""

import platform
import time
from pathlib import Path

import jax
import numpy as np

# BLAS and OpenMP workers spin for a while after a call, and would slow whoever runs next.
_SETTLE_SECONDS = 0.15


def time_once(function):
    """The seconds that a call takes, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    if getattr(result, "is_cuda", False):
        result.sum().item()
    return time.perf_counter() - start, result


def measure_medians(functions, round_count=3, pause=_SETTLE_SECONDS):
    """The median seconds of each function. They take turns, of three calls back to back."""
    seconds = [[] for _ in functions]
    for _ in range(round_count):
        for function, record in zip(functions, seconds, strict=True):
            time.sleep(pause)
            first = time_once(function)[0]
            # A short call after a pause would mostly time the waking of threads.
            record += [first] if first > 1 else [time_once(function)[0] for _ in range(3)]
    return [float(np.median(record)) for record in seconds]


def count_compiled_bytes(function, *args):
    usage = jax.jit(function).lower(*args).compile().memory_analysis()
    return usage.temp_size_in_bytes + usage.output_size_in_bytes


def compute_worst_error(actual, expected):
    actual = actual.detach().cpu() if hasattr(actual, "detach") else actual
    return float(abs(np.asarray(actual, np.float64) / expected - 1).max())


def describe_hardware():
    device = jax.devices()[0]
    name = device.device_kind
    info = Path("/proc/cpuinfo")
    if device.platform == "cpu" and info.exists():
        models = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        name = f"{len(models)} cores of {models[0].split(': ')[1]}" if models else name
    return f"{name}, Python {platform.python_version()}, JAX {jax.__version__}"
