"""Whitening and projection as Flax NNX modules."""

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
    from flax import nnx

__all__ = ["Frozen", "Projection", "Whitening"]


class Whitening(nnx.Module):
    """`jaxpca.layers.Whitening`, used like `nnx.BatchNorm`: `(..., d) -> (..., d)` or `(..., k)`.

    Its state is `nnx.BatchStat`. `model.train()`, `model.eval()` and `nnx.view` switch it.
    It has no parameters, so `rngs` is accepted and not used.

    >>> layer = jaxpca.nnx.Whitening(5, 2, reduce=True)
    >>> x = jax.random.normal(jax.random.key(0), (64, 5))
    >>> layer(x).shape
    (64, 2)
    >>> layer.eval()
    >>> layer(x[0]).shape
    (2,)
    """

    def __init__(
        self,
        num_features: int,
        n_components: int | None = None,
        *,
        reduce: bool = False,
        momentum: float | None = None,
        eps: float | None = None,
        axis_name: Hashable | None = None,
        use_running_average: bool = False,
        dtype: DTypeLike = float,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.layer = layers.Whitening(
            n_components, reduce=reduce, momentum=momentum, eps=eps, axis_name=axis_name
        )
        self.use_running_average = use_running_average
        arrays = flatten_state(self.layer.init(num_features, dtype))
        self.running = nnx.Dict({name: nnx.BatchStat(array) for name, array in arrays.items()})

    @property
    def state(self) -> layers.WhiteningState:
        """The state of the pure layer."""
        return unflatten_state({name: variable[...] for name, variable in self.running.items()})

    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: Any = None
    ) -> Array:
        if use_running_average is None:
            use_running_average = self.use_running_average
        y, state = self.layer.apply(self.state, x, training=not use_running_average, mask=mask)
        if not use_running_average:
            for name, array in flatten_state(state).items():
                self.running[name][...] = array
        return y

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Set the mode. `nnx.view` calls this.

        Args:
          use_running_average: whether to evaluate with the running statistics.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average


class Frozen(nnx.Variable):
    """A variable that is saved with the model, and that optimizers of `nnx.Param` do not update."""


class Projection(nnx.Module):
    """`transform` by a fitted `PCA`, as a layer: `(..., d) -> (..., k)`.

    It is frozen, or with `trainable` an affine layer whose `kernel` and `bias` start from the fit.

    >>> x = jax.random.normal(jax.random.key(0), (64, 5))
    >>> jaxpca.nnx.Projection(jaxpca.fit(x, 2))(x).shape
    (64, 2)
    """

    def __init__(self, pca: PCA, *, trainable: bool = False) -> None:
        check_pca(pca)
        self.trainable, self.feature_names = check_flag(trainable, "trainable"), pca.feature_names
        if trainable:
            self.kernel, self.bias = map(nnx.Param, compute_affine_map(pca))
        else:
            self.fitted = nnx.Dict({name: Frozen(a) for name, a in flatten_fit(pca).items()})

    @property
    def pca(self) -> PCA:
        """The fit of a frozen layer, without its effective sample size."""
        arrays = {name: variable[...] for name, variable in self.fitted.items()}
        return PCA(**arrays, feature_names=self.feature_names)

    def __call__(self, x: Any) -> Array:
        if self.trainable:
            return apply_affine_map(self.kernel[...], self.bias[...], x, self.feature_names)
        return transform(lax.stop_gradient(self.pca), x)
