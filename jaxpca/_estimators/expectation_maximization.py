"""The EM algorithm of probabilistic PCA: ridge regressions of the rows and the columns in turn."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.products import matmul, matmul_nt, matmul_tn, project_out
from jaxpca._arrays.safe_math import (
    get_machine_epsilon,
    safe_divide,
    safe_norm,
    safe_sqrt,
    sum_along,
)
from jaxpca._core.signs import align
from jaxpca._estimators.soft_impute import run_soft_impute
from jaxpca._linalg.decompositions import compute_svd
from jaxpca._linalg.fixed_point import attach_fixed_point_derivative, find_fixed_point
from jaxpca._linalg.qr import compute_r_factor
from jaxpca._linalg.ridge import compute_upper_factors, solve_ridge_rows, sum_posterior_covariances
from jaxpca._operators.standardization import compute_degrees_of_freedom

# Lower bound on the loadings' singular values, relative to the noise: zero is a fixed point of EM.
# A component at the bound explains 1e-2² = 1e-4 of the variance along it.
# Empirical; guarded by tests/test_missing.py.
_MIN_LOADING_TO_NOISE_RATIO = 1e-2
# Lower bound on the ratio of successive noise deviations, so that components which overfit the
# missing-data pattern decay before their ridge penalty does.
# Empirical; guarded by tests/test_missing.py.
_MIN_NOISE_DECAY_FACTOR = 0.7
# In eps, the relative change of a column's loadings in one step that is attributed to rounding.
# Empirical; guarded by tests/test_missing.py.
_STEP_ROUNDING_ERROR = 64


class ObservedData(NamedTuple):
    z: Array  # (n, d), centered and near unit scale, with zeros at missing entries
    observed: Array  # (n, d), zeros and ones
    weights: Array  # (n,), scaled so that weighted sums of squares are variances
    row_entry_counts: Array  # (n,), the number of observed entries
    column_entry_counts: Array  # (d,)

    @classmethod
    def from_data(cls, z: Array, mask: Array, weights: Array) -> "ObservedData":
        observed = mask.astype(z.dtype)
        weights = safe_divide(weights, weights.max())
        total = xp.maximum(weights.sum(), 1)
        weights /= xp.maximum(compute_degrees_of_freedom(weights, total), get_machine_epsilon(z))
        return cls(z, observed, weights, observed.sum(1), sum_along(observed, 0))

    @property
    def effective_shape(self) -> tuple[Array, Array]:
        """The numbers of rows and of columns that are not empty."""
        return xp.sign(self.row_entry_counts).sum(), xp.sign(self.column_entry_counts).sum()

    @property
    def has_missing_entries(self) -> Array:
        return (
            (self.row_entry_counts > 0) & (self.row_entry_counts < self.effective_shape[1])
        ).any()

    def count_noise_dimensions(self, k: Array) -> tuple[Array, Array]:
        """The number of noise dimensions at rank `k`, and its effective value given the mask.

        The second is negative if the model has more parameters than observed entries.
        """
        n, d = self.effective_shape
        # A row has k parameters (scores), and a column k + 1 (loadings and mean).
        # The k (k + 1) parameters of an affine map of the scores are counted twice.
        residual_degrees_of_freedom = (
            xp.maximum(self.row_entry_counts - k, 0).sum()
            - xp.minimum(self.column_entry_counts, k + 1).sum()
        )
        fraction = safe_divide(
            residual_degrees_of_freedom + k * (k + 1),
            xp.maximum(n - 1 - k, 0) * xp.maximum(d - k, 0),
        )
        discarded_count = xp.maximum(xp.minimum(n, d) - k, 0)
        return discarded_count, discarded_count * xp.minimum(fraction, 1)


class GaussianModel(NamedTuple):
    """Rows are Gaussian, with this mean and the covariance `loadings.T @ loadings + noise²`."""

    loadings: Array  # (k, d)
    mean: Array  # (d,)
    noise: Array

    def flatten(self) -> Array:
        return xp.concat([self.loadings.ravel(), self.mean, self.noise[None]])

    @classmethod
    def unflatten(cls, vector: Array, k: int) -> "GaussianModel":
        rows = vector[:-1].reshape(k + 1, -1)
        return cls(rows[:k], rows[k], vector[-1])

    @property
    def prior(self) -> Array:
        return self.noise * xp.eye(len(self.loadings), dtype=self.noise.dtype)


def run_em(
    problem: ObservedData, k: int, tolerance: Array, max_iterations: int
) -> tuple[GaussianModel, Array]:
    """The differentiable fixed point of `_run_em_step`, and whether the iteration converged."""
    constant_problem, tolerance = stop_gradient((problem, tolerance))
    has_missing_entries = constant_problem.has_missing_entries

    def step(vector: Array) -> Array:
        previous = GaussianModel.unflatten(vector, k)
        current = _run_em_step(constant_problem, previous)
        noise = xp.maximum(current.noise, _MIN_NOISE_DECAY_FACTOR * previous.noise)
        return _apply_lower_bounds(current._replace(noise=noise)).flatten()

    def has_moved(previous: Array, current: Array) -> Array:
        change, norms = (
            safe_norm(v[:-1].reshape(k + 1, -1), 0) for v in (current - previous, current)
        )
        eps = get_machine_epsilon(norms)
        change = safe_norm(xp.maximum(change - _STEP_ROUNDING_ERROR * eps * norms, 0))
        noise_change = abs(current[-1] - previous[-1]) - eps * safe_norm(norms)
        return has_missing_entries & (xp.maximum(change, noise_change) > tolerance * current[-1])

    fixed_point, converged = find_fixed_point(
        step, _initialize_model(constant_problem, k).flatten(), has_moved, max_iterations
    )

    def run_aligned_step(parameters: tuple[ObservedData, Array], vector: Array) -> Array:
        problem, solution = parameters
        model = _run_em_step(problem, GaussianModel.unflatten(vector, k))
        # The likelihood is rotation invariant. Alignment makes the fixed point isolated.
        loadings = align(model.loadings, GaussianModel.unflatten(solution, k).loadings)
        return xp.where(
            problem.has_missing_entries, model._replace(loadings=loadings).flatten(), solution
        )

    fixed_point = attach_fixed_point_derivative(
        run_aligned_step, (problem, fixed_point), fixed_point, max_iterations
    )
    return GaussianModel.unflatten(fixed_point, k), converged


def _initialize_model(problem: ObservedData, k: int) -> GaussianModel:
    """Approximate PCA of the data with its gaps filled by soft thresholding."""
    centered, mean, basis = run_soft_impute(problem.z, problem.observed, problem.weights, k)
    centered = centered * xp.sqrt(problem.weights)[:, None]
    deviations = safe_norm(matmul_nt(centered, basis), axis=0)
    discarded_count = xp.maximum(xp.minimum(*problem.effective_shape) - k, 1)
    noise = safe_sqrt((project_out(centered, basis) ** 2).sum() / discarded_count)
    return _apply_lower_bounds(GaussianModel(basis * deviations[:, None], mean, noise))


def _run_em_step(problem: ObservedData, model: GaussianModel) -> GaussianModel:
    """Regress the rows on the loadings, then the columns on the scores."""
    z, weights = problem.z, problem.weights[:, None]
    k = len(model.loadings)
    # On their principal axes, small loadings are not lost in the rounding of large ones.
    left_vectors = compute_svd(stop_gradient(model.loadings))[0]
    model = model._replace(loadings=matmul_tn(left_vectors, model.loadings))
    scores = solve_ridge_rows(
        z - model.mean[None, :], problem.observed, model.loadings, model.prior
    )
    observed_fraction = safe_divide(
        problem.row_entry_counts.sum(), xp.multiply(*problem.effective_shape)
    )
    posterior_covariance_factor, column_factors = _compute_posterior_factors(problem, model)

    basis = xp.concat([scores, xp.ones_like(weights)], axis=1)
    entry_weights = problem.observed * weights
    # The means have only an eps penalty, which gives an empty column the mean 0.
    mean_prior = np.pad(
        np.full((1, 1, 1), get_machine_epsilon(z), z.dtype), ((0, 0), (k, 0), (k, 0))
    )
    prior = xp.pad(column_factors, ((0, 0), (0, 1), (0, 1))) + mean_prior
    coefficients = solve_ridge_rows(z.T, entry_weights.T, basis.T, prior).T

    # At the fixed point, `residual_sum_of_squares = noise² * effective_count`. If the model could
    # interpolate every entry, the noise grows until it has suppressed enough components.
    residual_sum_of_squares = (entry_weights * (z - matmul(basis, coefficients)) ** 2).sum()
    # The effective rank is k minus the trace of the scores' posterior covariance.
    discarded_count, effective_count = problem.count_noise_dimensions(
        k - (posterior_covariance_factor**2).sum()
    )
    max_effective_count = discarded_count * observed_fraction
    noise = safe_sqrt(
        safe_divide(
            residual_sum_of_squares + model.noise**2 * (max_effective_count - effective_count),
            max_effective_count,
        )
    )

    # Parameter expansion: absorbing the scores' mean and covariance into the model preserves the
    # fixed points, and saves most of the steps when the noise is small.
    score_mean = safe_divide(sum_along(weights * scores, 0), weights.sum())
    scores -= score_mean[None, :]
    score_factor = compute_r_factor(
        xp.concat([safe_sqrt(weights) * scores, posterior_covariance_factor])
    )
    score_factor *= xp.sign(xp.diag(score_factor))[:, None]
    loadings = matmul(left_vectors, matmul(score_factor, coefficients[:k]))
    return GaussianModel(loadings, coefficients[k] + matmul(score_mean, coefficients[:k]), noise)


def _compute_posterior_factors(problem: ObservedData, model: GaussianModel) -> tuple[Array, Array]:
    """Each `r.T @ r` is the scores' posterior covariance, averaged over the rows.

    The first factor averages all rows. The other `d` exclude the rows that miss that column.
    """
    normalized_weights = safe_divide(problem.weights, problem.weights.sum())[:, None]
    # A minimum weight of eps gives an empty column a prior too.
    inclusion_weights = xp.concat(
        [
            xp.ones_like(normalized_weights),
            xp.maximum(problem.observed, get_machine_epsilon(normalized_weights)),
        ],
        axis=1,
    )
    covariances = sum_posterior_covariances(
        problem.observed, model.loadings, model.noise, normalized_weights * inclusion_weights
    )
    factors = compute_upper_factors(covariances)
    return factors[0], factors[1:]


def _apply_lower_bounds(model: GaussianModel) -> GaussianModel:
    """Bound the noise away from zero, and the loadings' singular values relative to the noise."""
    u, s, vt = compute_svd(model.loadings)
    eps = get_machine_epsilon(s)
    noise = xp.maximum(model.noise, eps * xp.maximum(s[0], 1))
    correction = matmul(u * xp.maximum(_MIN_LOADING_TO_NOISE_RATIO * noise - s, 0)[None, :], vt)
    return GaussianModel(model.loadings + correction, model.mean, noise)
