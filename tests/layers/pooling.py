"""Checks of `axis_name` that need several devices, and therefore a subprocess."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jax import P

from jaxpca.layers import Whitening
from tests.reference import compute_relative_error, generate_decaying, generate_with_spectrum

D = 12
UNPOOLED, POOLED = Whitening(4, reduce=True), Whitening(4, reduce=True, axis_name="rows")


def make_step(layer):
    return lambda state, x: layer.apply(state, x, training=True)


def differentiate(function):
    """A compiled function from a batch to a gradient, the outputs and the updated state."""
    state = UNPOOLED.init(D)

    def compute_loss(x):
        y, updated = function(state, x)
        factor = updated.statistics.factor
        return (y**3).sum(), (y, updated.matrix, factor.T @ factor, updated.mean)

    return jax.jit(lambda x: jax.tree.leaves(jax.grad(compute_loss, has_aux=True)(x)))


def map_over_shards(transform, layer, shard_count):
    def function(state, x):
        name = np.ravel(layer.axis_name)[-1].item()
        mapped = transform(make_step(layer), axis_name=name, in_axes=(None, 0), out_axes=(0, None))
        y, state = mapped(state, x.reshape(shard_count, -1, D))
        return y.reshape(len(x), -1), state

    return function


def check_pooling(cases):
    def assert_matches_reference(function, put=lambda x: x):
        compiled = differentiate(function)
        for (x, tolerance), expected in zip(cases, references, strict=True):
            errors = list(map(compute_relative_error, compiled(put(x)), expected))
            np.testing.assert_array_less(errors, tolerance)

    reference = differentiate(make_step(UNPOOLED))
    references = [reference(x) for x, _ in cases]
    for transform in jax.vmap, jax.pmap:
        assert_matches_reference(map_over_shards(transform, POOLED, 2))
    sharded = partial(jax.shard_map, in_specs=(P(), P("rows")), out_specs=(P("rows"), P()))
    nested = map_over_shards(jax.vmap, replace(UNPOOLED, axis_name=("rows", "examples")), 5)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
        # JAX has no collectives over a `vmap` inside a `shard_map` that checks its types.
        functions = sharded(make_step(POOLED)), sharded(nested, check_vma=False)
        for function in *functions, make_step(UNPOOLED):
            assert_matches_reference(function, lambda x: jax.device_put(x, P("rows")))


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    # The second case triggers the fallback solver and amplifies rounding errors by 1e3.
    steep = generate_with_spectrum(10, D, [100, 0.3, 0.2, 0.1, 0.01], mean=1)
    check_pooling([(generate_decaying(10, D, mean=100), 1e-4), (steep, 1e-3)])
