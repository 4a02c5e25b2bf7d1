"""Preconditioned conjugate gradients, for many systems at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxpca._arrays.control_flow import run_while_loop
from jaxpca._arrays.safe_math import floor_to_power_of_two, get_machine_epsilon, safe_divide

MAX_ITERATIONS = 2000


class _State(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    energy: Array
    step_count: Array


def solve_conjugate_gradient(
    operator: Callable[[Array], Array], right: Array, precondition: Callable[[Array], Array]
) -> Array:
    """Solve `operator(x) = right`, where each row is its own positive definite system.

    If rounding has made a system indefinite, its row stops at the last iterate before a direction
    of negative curvature (Steihaug, 1983). A row that runs out of iterations is NaN.
    """
    scale = floor_to_power_of_two(abs(right).max(1, keepdims=True))
    right = right / scale

    def compute_dot(a: Array, b: Array) -> Array:
        return (a * b).sum(1, keepdims=True)

    # A relative residual of 1e-5 in float32, and 1e-11 in float64.
    tolerance = get_machine_epsilon(right) ** 1.4 * compute_dot(right, right)

    def find_unconverged(state: _State) -> Array:
        return compute_dot(state.residual, state.residual) > tolerance

    def step(state: _State) -> _State:
        preconditioned = precondition(state.residual)
        energy = compute_dot(state.residual, preconditioned)
        direction = preconditioned + safe_divide(energy, state.energy) * state.direction
        direction = jnp.where(find_unconverged(state), direction, 0)
        product = operator(direction)
        curvature = compute_dot(direction, product)
        step_size = jnp.where(curvature <= 0, 0, safe_divide(energy, curvature))
        solution = state.solution + step_size * direction
        residual = jnp.where(curvature <= 0, 0, state.residual - step_size * product)
        return _State(solution, residual, direction, energy, state.step_count + 1)

    initial_state = _State(0 * right, right, 0 * right, 0 * tolerance, jnp.asarray(0))
    final_state = run_while_loop(
        lambda s: find_unconverged(s).any() & (s.step_count < MAX_ITERATIONS), step, initial_state
    )
    return jnp.where(find_unconverged(final_state), jnp.nan, final_state.solution * scale)
