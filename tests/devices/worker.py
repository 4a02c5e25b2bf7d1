"""One of two processes that fit their rows together. Its arguments are a port and a rank."""

import sys

import jax
from jax.sharding import NamedSharding, PartitionSpec

import jaxpca
from tests.reference import (
    assert_accurate,
    compute_reference,
    compute_relative_error,
    generate_with_spectrum,
)

if __name__ == "__main__":
    address, rank = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    x = generate_with_spectrum(400, 6, [1, 0.1, 1e-3, 1e-4], mean=10)
    local_rows = slice(200 * rank, 200 * (rank + 1))
    sharding = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
    pca, scores = jaxpca.fit_transform(
        jax.make_array_from_process_local_data(sharding, x[local_rows]), 3
    )
    pca = jax.device_get(pca)
    assert_accurate(pca, x)
    expected = (x[local_rows] - compute_reference(x).mean) @ pca.components.T
    assert compute_relative_error(scores.addressable_data(0), expected) < 1e-5
    jax.distributed.shutdown()
