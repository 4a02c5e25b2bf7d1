"""What solvers and the derivative rule see of the data."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np
from jax import Array

from jaxpca._backends.default import Layout


@dataclass(frozen=True)
class Operator(ABC):
    """A covariance `C = z.T @ z`, of an `(n, d)` matrix `z` that need not exist.

    The largest column of `z` has a norm near 1, so nothing overflows when squared. Vectors in
    feature space are rows, `(b, d)`. Only the first two methods are differentiable, and the others
    are called inside `call_on_platform`.
    """

    column_norms: Array  # (d,)
    storage_rounding: Array  # (d,), in eps, the noise that storing a large mean left in each column
    max_rank: Array  # given the absent rows and the constant columns

    @abstractmethod
    def apply_covariance(self, vectors: Array) -> Array:
        """`vectors @ C`."""

    def compute_covariance_tangent(self, tangent: Self, vectors: Array) -> Array:
        """The derivative of `apply_covariance(vectors)` along `tangent`."""
        return jax.jvp(lambda operator: operator.apply_covariance(vectors), (self,), (tangent,))[1]

    @abstractmethod
    def compute_covariance(self, *, widen: bool = False) -> Array:
        """`C`, `(d, d)`. With `widen`, it is summed in float64 if the back end has that."""

    @abstractmethod
    def project_covariance(self, vectors: Array) -> Array:
        """`vectors @ C @ vectors.T`, summed in float64 if the back end has that."""

    @abstractmethod
    def compute_residual_variance(self, vectors: Array) -> Array:
        """The variance that orthonormal `vectors` leave unexplained."""

    def compute_factor(self) -> Array:
        """A `(min(n, d), d)` matrix with the singular values and right vectors of `z`."""
        raise NotImplementedError

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype:
        return self.column_norms.dtype

    @property
    def reduced_axes(self) -> tuple[Hashable, ...]:
        """The axes of `shard_map` that its methods sum over."""
        return ()

    def get_product_error(self) -> Array | None:
        """The rounding of `apply_covariance`, if that is the same along every direction."""
        return None
