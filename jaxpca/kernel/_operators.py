"""The covariance in feature space, as an operator for the solvers and the derivative rule."""

from dataclasses import dataclass, replace
from typing import Self

import jax
from jax import Array
from jax.lax import stop_gradient

from jaxpca._arrays.control_flow import run_for_loop
from jaxpca._arrays.hashing import generate_hashed_uniform
from jaxpca._arrays.namespace import xp
from jaxpca._arrays.products import matmul, matmul_nt
from jaxpca._arrays.safe_math import (
    cast_to_float64,
    floor_to_power_of_two,
    get_machine_epsilon,
    safe_divide,
    safe_norm,
    safe_sqrt,
    sum_along,
)
from jaxpca._backends.default import Layout
from jaxpca._linalg.decompositions import compute_eigh
from jaxpca._linalg.orthogonalization import orthonormalize
from jaxpca._operators.base import Operator
from jaxpca.kernel._blocks import KernelMatrix
from jaxpca.solvers.base import (
    Request,
    Solver,
    Spectrum,
    build_spectrum,
    can_iterate,
    get_block_size,
)
from jaxpca.solvers.block_lanczos import Krylov, run_block_lanczos

# Up to this side, one float64 `eigh` is about as fast as an iteration, and compiles sooner.
_MAX_FORMED_SIDE = 256
# In the exact method, twice the vectors save a third of the passes, and cost a fifth more.
_MIN_BLOCK_SIZE = 32
_LANDMARK_POWER_STEPS = 6
_MIN_PROBE_COUNT = 8
# The most kernel entries that are evaluated in float64 to form it, or to refine small gaps.
_MAX_FLOAT64_ENTRIES = 2**24


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KernelCovariance(Operator):
    """A symmetric `(m, m)` operator with the eigenvalues of the covariance in feature space.

    Without `whitener` the basis is all the rows, and this is their centered and weighted kernel
    matrix. With it, this is the covariance of the rows' Nyström features. Either is in units of its
    norm, and has `product_error` added to its diagonal, so that rounding leaves it semidefinite.
    """

    product_error: Array
    kernel_matrix: KernelMatrix
    row_weights: Array  # (n,), scaled so that weighted sums of squares are variances in those units
    basis_fractions: Array  # (m,), which sum to 1 and define the mean of the basis
    whitener: Array | None  # (m, m), from the centered kernel values of landmarks to features
    initial_vectors: Array | None = None  # (b, m), from `center`

    @classmethod
    def build(
        cls,
        kernel_matrix: KernelMatrix,
        row_weights: Array,
        basis_fractions: Array,
        whitener: Array | None,
        rank: Array,
        product_error: Array,
    ) -> Self:
        ones = 1 + 0 * stop_gradient(kernel_matrix.column_means * product_error)
        return cls(
            column_norms=ones / len(ones) ** 0.5,
            storage_rounding=0 * ones,
            max_rank=rank,
            product_error=product_error,
            kernel_matrix=kernel_matrix,
            row_weights=row_weights,
            basis_fractions=basis_fractions,
            whitener=whitener,
        )

    @property
    def layout(self) -> Layout:
        side = len(self.column_norms)
        return Layout((side, side), side * len(self.row_weights))

    def get_product_error(self) -> Array:
        return self.product_error

    def compute_coefficients(self, vectors: Array) -> Array:
        """Each of `(b, m)` vectors as a combination of the basis that sums to zero."""
        if self.whitener is None:
            coefficients = vectors * safe_sqrt(self.row_weights)[None, :]
        else:
            coefficients = matmul(vectors, self.whitener)
        return coefficients - sum_along(coefficients, 1)[:, None] * self.basis_fractions[None, :]

    def apply_covariance(self, vectors: Array) -> Array:
        coefficients = self.compute_coefficients(vectors)
        if self.whitener is None:
            products = self.kernel_matrix.apply_symmetric(coefficients)
        else:
            zeros = xp.zeros((len(vectors), 1), vectors.dtype)
            products = self.kernel_matrix.apply_cross_product(coefficients, self.row_weights, zeros)
        return self._transpose_coefficients(products) + self.product_error * vectors

    def center(self, k: int, gram: Array) -> tuple[Self, Array]:
        """The operator with the kernel's column means, and with vectors for a solver to start from.

        Evaluating the kernel costs more than multiplying by it, so one pass gives both.
        `gram` is the centered kernel matrix of the landmarks, if there are any. The pass also meets
        outliers that a sample missed. The second result squared is the factor that they add
        to the norm, which is divided out.
        """
        matrix, side = self.kernel_matrix, self.shape[0]
        count = max(get_block_size(k), _MIN_BLOCK_SIZE if self.whitener is None else 0)
        vectors = generate_hashed_uniform(
            (count if _is_iterative(side, k) else _MIN_PROBE_COUNT, side), self.dtype
        )
        if self.whitener is not None:
            vectors = _mix_in_leading_vectors(vectors, stop_gradient(matmul(self.whitener, gram)))
        # The last row gives the means, so that this pass has the shape of the others.
        probes = stop_gradient(self.compute_coefficients(vectors[:-1]))
        if self.whitener is None:
            products = matrix.apply_symmetric(xp.concat([probes, self.basis_fractions[None, :]]))
            images, means = products[:-1], products[-1]
        else:
            total = self.row_weights.sum()
            # In two halves, since the kernel's units alone may leave the dtype's range.
            root = stop_gradient(safe_sqrt(total))
            probes *= root
            constants = xp.eye(len(vectors), dtype=self.dtype)[:, -1:]
            products = matrix.apply_cross_product(
                xp.pad(probes, ((0, 1), (0, 0))), safe_divide(self.row_weights, total), constants
            )
            means = products[-1]
            images = (products[:-1] - matmul(probes, means)[:, None] * means[None, :]) * root
        images = stop_gradient(self._transpose_coefficients(images))
        growth = floor_to_power_of_two(xp.sqrt(xp.maximum(_estimate_norm(vectors[:-1], images), 1)))
        return replace(
            self,
            kernel_matrix=replace(matrix, column_means=means),
            row_weights=self.row_weights / growth**2,
            initial_vectors=xp.concat([images, vectors[-1:]]),
        ), growth

    def _transpose_coefficients(self, products: Array) -> Array:
        """The transpose of `compute_coefficients`."""
        products = products - matmul(products, self.basis_fractions)[:, None]
        if self.whitener is None:
            return products * safe_sqrt(self.row_weights)[None, :]
        return matmul_nt(products, self.whitener)

    def project_covariance(self, vectors: Array) -> Array:
        operator = self._cast_if_small()
        images = operator.apply_covariance(vectors.astype(operator.dtype))
        projected = matmul_nt(*cast_to_float64((images, vectors)))
        return (projected + projected.T) / 2

    def compute_covariance(self, *, widen: bool = False) -> Array:
        operator = self._cast_if_small()
        return cast_to_float64(
            operator.apply_covariance(xp.eye(self.shape[0], dtype=operator.dtype))
        )

    def compute_residual_variance(self, vectors: Array) -> Array:
        """The trace is not known, and a kernel fit does not report what it discards."""
        return 0 * self.column_norms[0]

    def _cast_if_small(self) -> Self:
        is_small = len(self.row_weights) * self.shape[0] <= _MAX_FLOAT64_ENTRIES
        return cast_to_float64(self) if is_small else self


def _estimate_norm(vectors: Array, images: Array) -> Array:
    """The Rayleigh quotient after half a power step, which is tight if one value dominates."""
    norm = safe_norm(images.ravel())
    return norm * safe_divide(norm, abs((vectors * images).sum(1)).sum())


def _mix_in_leading_vectors(random_rows: Array, features: Array) -> Array:
    """Add the leading directions of the landmarks' own `features`, which are its columns.

    In equal parts, so that a direction which the landmarks lack is found as soon as ever.
    """

    def run_power_step(_: Array, rows: Array) -> Array:
        return orthonormalize(matmul_nt(matmul(rows, features), features))

    leading = run_for_loop(_LANDMARK_POWER_STEPS, run_power_step, random_rows + 0 * features[:1])
    return leading + safe_divide(random_rows, safe_norm(random_rows)[:, None])


def _is_iterative(side: int, k: int) -> bool:
    return side > _MAX_FORMED_SIDE and can_iterate((side, side), k)


@dataclass(frozen=True)
class KernelSolver(Solver):
    """`eigh` of the formed operator if that is small, and otherwise Krylov."""

    def count_derivative_vectors(self, shape: tuple[int, int], request: Request) -> int:
        return get_block_size(request.k) if _is_iterative(shape[0], request.k) else shape[0]

    def solve(self, operator: Operator, request: Request) -> Spectrum:
        assert isinstance(operator, KernelCovariance) and operator.initial_vectors is not None
        if _is_iterative(operator.shape[0], request.k):
            # Scores need the eigenvectors as exactly as a derivative does.
            request = replace(request, for_derivative=True)
            spectrum = run_block_lanczos(operator, request, Krylov(), operator.initial_vectors)
        else:
            matrix = operator.compute_covariance(widen=True)
            variances, vectors, _ = compute_eigh(matrix, is_widened=matrix.dtype != operator.dtype)
            deviations = safe_sqrt(variances).astype(operator.dtype)
            error_bound = 4 * get_machine_epsilon(deviations) * deviations
            spectrum = build_spectrum(
                operator, request, deviations, vectors, error_bound, error_bound, xp.array(True)
            )
        # A null variance is the added diagonal, and as much again of rounding.
        return spectrum._replace(
            rank_tolerance=xp.maximum(
                spectrum.rank_tolerance, safe_sqrt(2 * operator.product_error)
            )
        )
