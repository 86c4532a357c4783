"""Adaptive Runge-Kutta integration from time 0 to 1."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxfilter.core.matrices import Scalar
from jaxfilter.core.repetition import repeat
from jaxfilter.kernel.modes import unchecked

State = Float[Array, "*shape"]

# Cash and Karp's pair, solved again for stages at times 0, 2c/3, c, c/(2 − 8c + 10c²), 1 and
# √(11/14), where c = 1/√11. Theirs are all multiples of 1/40, so a step over 40 periods meets
# one phase and sees no error. Column j holds the weight of stage j's rate in the later stages,
# in the fifth-order result and in the fourth-order one.
_TABLEAU = np.loadtxt(
    """
 0.201007563051842  0                  0                 0                  0                 0
 0.075377836144441  0.226133508433323  0                 0                  0                 0
 0.308868082586426 -0.937589525717244  1.235383922166358 0                  0                 0
-0.234705120989878  2.577720204698829 -2.610560845216892 1.267545761507941  0                 0
 0.002806218170784  0.503318205851656 -0.122554229179146 0.442869517951717  0.059965547632908 0
 0.098451467183113  0  0.404445151729335  0.218436800926679 -0.012973622143494  0.291640202304367
 0.102682596028444  0  0.386194252750347  0.252115319433538  0.009007831787671  0.25
    """.strip().splitlines()
)
_SAFETY, _MOST_SHRINKING, _MOST_GROWTH = 0.8, 0.1, 5.0


class Equation(NamedTuple):
    """An autonomous equation. Its functions close over no traced value.

    Attributes:
        rates: (parameters, state) -> the state's derivative in time.
        allowance: (parameters, state, time) -> the error that a step to there may make.
        max_steps: How many steps may be tried.
        shortest: A step of this length is taken whatever its error, if it is finite.
    """

    rates: Callable[[PyTree, State], State]
    allowance: Callable[[PyTree, State, Scalar], State]
    max_steps: int
    shortest: float = 0


class Solution(NamedTuple):
    """`state` is NaN unless time 1 was reached. `stalled` is 1 if the steps ran out first."""

    state: State
    steps: Scalar
    stalled: Scalar


def step(rates: Callable[[State], State], state: State, length: Scalar) -> tuple[State, State]:
    """The state after one step, and an estimate of its error."""
    weights = np.vstack([_TABLEAU[:-1], _TABLEAU[-2] - _TABLEAU[-1]]).T.astype(state.dtype)
    weights = weights.reshape(*weights.shape, *[1] * state.ndim)

    def stage(loop: tuple, column: tuple) -> tuple[tuple, None]:
        (change, sums), (index, weight) = loop, column
        sums += weight * (length * rates(state + change))
        return (lax.dynamic_index_in_dim(sums, index, keepdims=False), sums), None

    start = jnp.zeros_like(state), jnp.zeros((len(_TABLEAU), *state.shape), state.dtype)
    (change, sums), _ = lax.scan(stage, start, (np.arange(len(weights)), weights))
    return state + change, sums[-1]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def integrate(equation: Equation, parameters: PyTree, start: State, longest: Scalar) -> Solution:
    """No step exceeds `longest`. Derivatives hold the lengths of the steps fixed."""
    return _search(equation, parameters, start, longest, keeps_lengths=False)[0]


@integrate.defjvp
@unchecked
def _integrate_jvp(
    equation: Equation, primals: tuple, tangents: tuple
) -> tuple[Solution, Solution]:
    # Only accepted steps are taken again: a rejected one may have overflowed.
    parameters, start, longest = lax.stop_gradient(primals)
    found, lengths = _search(equation, parameters, start, longest, keeps_lengths=True)

    def replay(parameters: PyTree, start: State) -> Solution:
        def advance(index: Array, state: State) -> State:
            return step(partial(equation.rates, parameters), state, lengths[index])[0]

        state = repeat(advance, start, found.steps.astype(int), equation.max_steps)
        return found._replace(state=jnp.where(jnp.isnan(found.state), jnp.nan, state))

    return jax.jvp(replay, primals[:2], tangents[:2])


class _Search(NamedTuple):
    state: State
    time: Scalar
    length: Scalar
    steps: Scalar
    attempts: Int[Array, ""]
    lengths: Float[Array, " max_steps"]


def _search(
    equation: Equation, parameters: PyTree, start: State, longest: Scalar, keeps_lengths: bool
) -> tuple[Solution, Float[Array, " max_steps"]]:
    """The solution, and the lengths of its steps, after which come zeros."""
    tiny = jnp.finfo(start.dtype).eps ** 2

    def moving(at: _Search) -> Array:
        # Steps shrink to nothing where the rates are NaN or the solution blows up.
        return (at.time < 1) & (at.length > tiny) & (at.time + at.length > at.time)

    def attempt(at: _Search) -> _Search:
        length = jnp.minimum(at.length, 1 - at.time)
        time = jnp.where(at.length < 1 - at.time, at.time + length, 1)
        state, error = step(partial(equation.rates, parameters), at.state, length)
        excess = jnp.where(error == 0, 0, abs(error) / equation.allowance(parameters, state, time))
        excess = jnp.where(jnp.isfinite(state + excess), excess, jnp.inf).max()
        forced = length <= equation.shortest
        taken = jnp.where(forced, jnp.isfinite(state).all(), excess <= 1)
        growth = jnp.clip(_SAFETY * excess**-0.2, _MOST_SHRINKING, _MOST_GROWTH)
        following = jnp.where(
            forced & ~taken, 0, jnp.clip(length * growth, equation.shortest, longest)
        )
        return _Search(
            jnp.where(taken, state, at.state),
            jnp.where(taken, time, at.time),
            following,
            at.steps + taken,
            at.attempts + 1,
            lax.dynamic_update_index_in_dim(
                at.lengths, jnp.where(taken, length, 0), at.steps.astype(int), 0
            ),
        )

    zero, none = jnp.zeros((), start.dtype), jnp.zeros((), jnp.int32)
    lengths = jnp.zeros(equation.max_steps if keeps_lengths else 1, start.dtype)
    end = lax.while_loop(
        lambda at: moving(at) & (at.attempts < equation.max_steps),
        attempt,
        _Search(start, zero, zero + jnp.minimum(longest, 1), zero, none, lengths),
    )
    state = jnp.where(end.time < 1, jnp.nan, end.state)
    return Solution(state, end.steps, moving(end).astype(start.dtype)), end.lengths
