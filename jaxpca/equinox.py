"""Whitening and projection as Equinox modules.

Unless they are trainable, they keep their arrays in `eqx.nn.State`, because weight decay shrinks
any array in the model. Build the model with `eqx.nn.make_with_state`.
"""

from collections.abc import Hashable
from typing import Any

from jax import Array, lax
from jax.typing import DTypeLike

from jaxpca import layers
from jaxpca._core.result import PCA, check_pca
from jaxpca._inputs.extras import require_extra
from jaxpca._inputs.tables import FeatureNames
from jaxpca._inputs.validation import check_flag
from jaxpca._transforms.projection import apply_affine_map, compute_affine_map, transform
from jaxpca.layers.checkpoints import flatten_fit

with require_extra("equinox"):
    import equinox as eqx

__all__ = ["Projection", "Whitening"]


class Whitening(eqx.nn.StatefulLayer):
    """`jaxpca.layers.Whitening`, used like `eqx.nn.BatchNorm`, but with the features last.

    Call it on one example under a `vmap` named `axis_name`, or on a whole batch.
    `eqx.nn.inference_mode` switches it.

    >>> import equinox as eqx
    >>> layer, state = eqx.nn.make_with_state(jaxpca.equinox.Whitening)(5, axis_name="batch")
    >>> x = jax.random.normal(jax.random.key(0), (64, 5))
    >>> y, state = jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x, state)
    >>> eqx.nn.inference_mode(layer)(x[0], state)[0].shape
    (5,)
    """

    index: eqx.nn.StateIndex
    inference: bool
    layer: layers.Whitening = eqx.field(static=True)

    def __init__(
        self,
        input_size: int,
        n_components: int | None = None,
        *,
        reduce: bool = False,
        momentum: float | None = None,
        eps: float | None = None,
        axis_name: Hashable | None = None,
        inference: bool = False,
        dtype: DTypeLike = float,
    ) -> None:
        self.layer = layers.Whitening(
            n_components, reduce=reduce, momentum=momentum, eps=eps, axis_name=axis_name
        )
        self.index = eqx.nn.StateIndex(self.layer.init(input_size, dtype))
        self.inference = inference

    def __call__(
        self,
        x: Any,
        state: eqx.nn.State,
        *,
        key: Array | None = None,
        inference: bool | None = None,
        mask: Any = None,
    ) -> tuple[Array, eqx.nn.State]:
        if inference is None:
            inference = self.inference
        y, updated_state = self.layer.apply(
            state.get(self.index), x, training=not inference, mask=mask
        )
        return y, state if inference else state.set(self.index, updated_state)


class Projection(eqx.nn.StatefulLayer):
    """`transform` by a fitted `PCA`, as a layer: `(..., d) -> (..., k)`.

    It is frozen, or with `trainable` an affine layer whose `weight` and `bias` start from the fit.
    A trainable layer needs no state, and returns a given `state` unchanged.

    >>> import equinox as eqx
    >>> x = jax.random.normal(jax.random.key(0), (64, 5))
    >>> layer, state = eqx.nn.make_with_state(jaxpca.equinox.Projection)(jaxpca.fit(x, 2))
    >>> layer(x[0], state)[0].shape
    (2,)
    """

    index: eqx.nn.StateIndex | None = None
    weight: Array | None = None  # (d, k)
    bias: Array | None = None
    feature_names: FeatureNames | None = eqx.field(static=True, default=None)

    def __init__(self, pca: PCA, *, trainable: bool = False) -> None:
        check_pca(pca)
        if check_flag(trainable, "trainable"):
            (self.weight, self.bias), self.feature_names = (
                compute_affine_map(pca),
                pca.feature_names,
            )
        else:
            self.index = eqx.nn.StateIndex(PCA(**flatten_fit(pca), feature_names=pca.feature_names))

    def is_stateful(self) -> bool:
        return self.index is not None

    def __call__(
        self, x: Any, state: eqx.nn.State | None = None, *, key: Array | None = None
    ) -> Any:
        if self.weight is not None and self.bias is not None:
            y = apply_affine_map(self.weight, self.bias, x, self.feature_names)
            return y if state is None else (y, state)
        if state is None or self.index is None:
            raise TypeError("state is None, but must come from eqx.nn.make_with_state.")
        return transform(lax.stop_gradient(state.get(self.index)), x), state
