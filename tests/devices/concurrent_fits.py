"""Batched LAPACK calls that overlap, in a process whose thread pool has two threads."""

import os

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxpca
from tests.reference import (
    assert_accurate,
    generate_decaying,
    generate_with_spectrum,
    get_batch_element,
)

if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    x = np.stack([generate_decaying(200, 48, seed=seed) for seed in range(32)])
    x[3] = generate_with_spectrum(
        200, 48, np.geomspace(1, 1e-4, 48)
    )  # triggers the fallback solver
    fit_all = jax.jit(jax.vmap(jaxpca.fit))
    cases = [(jax.jit(lambda x: (fit_all(x), fit_all(x + 1))), x)]
    for kind in AxisType.Auto, AxisType.Explicit:
        mesh = jax.make_mesh((2,), ("batch",), axis_types=(kind,))
        sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
        cases.append((lambda x: (fit_all(x),), sharded))
    for function, datasets in cases:
        for _ in range(20):
            fits = jax.device_get(function(datasets))[0]
        for index in 3, 31:
            assert_accurate(get_batch_element(fits, index), x[index])
