"""Whitening and projection as Flax Linen modules."""

from collections.abc import Hashable
from typing import Any

from jax import Array, lax
from jax.typing import DTypeLike

from jaxpca import layers
from jaxpca._core.result import PCA, check_pca
from jaxpca._inputs.extras import require_extra
from jaxpca._inputs.validation import check_flag
from jaxpca._transforms.projection import apply_affine_map, compute_affine_map, transform
from jaxpca.layers.checkpoints import flatten_fit, flatten_state, unflatten_state

with require_extra("nnx"):
    from flax import linen

__all__ = ["Projection", "Whitening"]


class Whitening(linen.Module):
    """`jaxpca.layers.Whitening`, used like `linen.BatchNorm`: its state is in `batch_stats`.

    >>> layer = jaxpca.linen.Whitening(2, reduce=True)
    >>> x = jax.random.normal(jax.random.key(0), (64, 5))
    >>> variables = layer.init(jax.random.key(0), x, use_running_average=True)
    >>> y, variables = layer.apply(variables, x, use_running_average=False, mutable="batch_stats")
    >>> layer.apply(variables, x[0], use_running_average=True).shape
    (2,)
    """

    n_components: int | None = None
    reduce: bool = False
    momentum: float | None = None
    eps: float | None = None
    axis_name: Hashable | None = None
    use_running_average: bool | None = None
    dtype: DTypeLike = float

    @linen.compact
    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: Any = None
    ) -> Array:
        use_running_average = linen.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        layer = layers.Whitening(
            self.n_components,
            reduce=self.reduce,
            momentum=self.momentum,
            eps=self.eps,
            axis_name=self.axis_name,
        )
        running = self.variable(
            "batch_stats", "running", lambda: flatten_state(layer.init(x.shape[-1], self.dtype))
        )
        # `init` may run on one row, or outside the named axis, and must leave the state empty.
        training = not (use_running_average or self.is_initializing())
        y, state = layer.apply(unflatten_state(running.value), x, training=training, mask=mask)
        if training:
            running.value = flatten_state(state)
        return y


class Projection(linen.Module):
    """`transform` by a fitted `PCA`, as a layer: `(..., d) -> (..., k)`.

    It is frozen, in the collection `frozen`, or with `trainable` an affine layer whose `kernel` and
    `bias` start from the fit.

    >>> x = jax.random.normal(jax.random.key(0), (64, 5))
    >>> layer = jaxpca.linen.Projection(jaxpca.fit(x, 2))
    >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
    (64, 2)
    """

    pca: PCA
    trainable: bool = False

    @linen.compact
    def __call__(self, x: Any) -> Array:
        check_pca(self.pca)
        feature_names = self.pca.feature_names
        if check_flag(self.trainable, "trainable"):
            kernel = self.param("kernel", lambda _: compute_affine_map(self.pca)[0])
            bias = self.param("bias", lambda _: compute_affine_map(self.pca)[1])
            return apply_affine_map(kernel, bias, x, feature_names)
        arrays = self.variable("frozen", "fitted", flatten_fit, self.pca).value
        return transform(lax.stop_gradient(PCA(**arrays, feature_names=feature_names)), x)
