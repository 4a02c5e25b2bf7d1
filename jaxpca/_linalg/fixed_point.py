"""Fixed points of slowly contracting maps, and their derivatives."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxpca._arrays.control_flow import define_custom_jvp, run_while_loop
from jaxpca._arrays.namespace import stop_gradient, xp
from jaxpca._arrays.safe_math import floor_to_power_of_two, get_machine_epsilon, safe_norm

Map = Callable[[Array], Array]


class _State(NamedTuple):
    point: Array
    velocity: Array
    momentum_steps: Array
    is_moving: Array
    step_count: Array


def find_fixed_point(
    step: Map, start: Array, has_moved: Callable[[Array, Array], Array], max_iterations: int
) -> tuple[Array, Array]:
    """Repeat `step` while `moved(before, after)`. Returns the point, and whether it converged.

    Nesterov's momentum, dropped whenever the step opposes it, takes about the square root
    of the plain number of steps. A point that is not finite ends the iteration, unconverged.
    """

    def advance(state: _State) -> _State:
        extrapolated = (
            state.point + state.momentum_steps / (state.momentum_steps + 3) * state.velocity
        )
        point = step(extrapolated)
        velocity = point - state.point
        momentum_steps = xp.where(
            ((point - extrapolated) * velocity).sum() > 0, state.momentum_steps + 1, 0
        )
        return _State(
            point, velocity, momentum_steps, has_moved(extrapolated, point), state.step_count + 1
        )

    def should_continue(state: _State) -> Array:
        return (
            state.is_moving & xp.isfinite(state.point).all() & (state.step_count < max_iterations)
        )

    initial_state = _State(
        start, 0 * start, xp.zeros((), start.dtype), xp.array(True), xp.asarray(0)
    )
    final_state = run_while_loop(should_continue, advance, initial_state)
    return final_state.point, ~final_state.is_moving & xp.isfinite(final_state.point).all()


def attach_fixed_point_derivative(
    step: Callable[[Any, Array], Array], parameters: Any, point: Array, max_iterations: int
) -> Array:
    """`point`, with the derivative in `parameters` that `step(parameters, point) = point` implies.

    The derivative is NaN if its iteration does not converge. `step` must not close over traced
    values, and is traced only under differentiation.
    """
    return _pass_point(step, max_iterations, parameters, stop_gradient(point))


@partial(define_custom_jvp, nondiff_argnums=(0, 1))
def _pass_point(step: Any, max_iterations: int, parameters: Any, point: Array) -> Array:
    return point


@_pass_point.defjvp
def _(
    step: Any, max_iterations: int, primals: tuple[Any, Array], tangents: tuple[Any, Array]
) -> tuple[Array, Array]:
    def solve(multiply: Map, right: Array) -> Array:
        scale = floor_to_power_of_two(abs(right).max())
        right = right / scale

        def has_moved(before: Array, after: Array) -> Array:
            # 1e-5 in float32 and 1e-11 in float64, as for conjugate gradients.
            return safe_norm(after - before) > get_machine_epsilon(right) ** 0.7 * safe_norm(after)

        solution, converged = find_fixed_point(
            lambda x: x + right - multiply(x), right, has_moved, max_iterations
        )
        return xp.where(converged, solution * scale, xp.nan)

    def find_root(parameters: Any) -> Array:
        return lax.custom_root(
            lambda x: x - step(parameters, x),
            primals[1],
            lambda _, x: x,
            lambda multiply, right: lax.custom_linear_solve(multiply, right, solve, solve),
        )

    return jax.jvp(find_root, primals[:1], tangents[:1])
