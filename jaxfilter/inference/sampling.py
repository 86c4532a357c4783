"""Random draws: of a model's states and observations, and of the states given data."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxfilter.core.angles import wrap
from jaxfilter.core.arrays import check_count
from jaxfilter.core.memory import check_fits
from jaxfilter.core.status import Status, reported
from jaxfilter.factors.factor import draw
from jaxfilter.inference.assembly import assemble, blank_data, prepare
from jaxfilter.inference.compiling import jit_for_recent_shapes
from jaxfilter.inference.data import Clock, Data, read_data, read_schedule
from jaxfilter.inference.inputs import Inputs
from jaxfilter.inference.outcome import add_trouble, explain, load, solve
from jaxfilter.inference.results import Simulation
from jaxfilter.inference.series import suits_a_kernel
from jaxfilter.kalman import loops
from jaxfilter.kalman.methods import Method, Rule, read_rule
from jaxfilter.kalman.recursion import Schedule, means_only
from jaxfilter.kalman.system import Curve, Rows, Stage, System
from jaxfilter.kernel import modes
from jaxfilter.models.priors import Diffuse
from jaxfilter.models.state_space import StateSpaceModel
from jaxfilter.montecarlo.drawing import move, moved


def simulate(
    model: StateSpaceModel, key: PRNGKeyArray, steps: int, inputs: Any = None, times: Any = None
) -> Simulation:
    """Draw one series of (states, observations). For several, `jax.vmap` over keys.

    Examples:
        >>> import jax, jaxfilter as jf
        >>> walk = jf.StateSpaceModel(jf.Gaussian(0, 1), jf.Linear(1, 1), jf.Linear(1, 1))
        >>> states, ys = jf.simulate(walk, jax.random.key(0), steps=100)
        >>> ys.shape
        (100, 1)
    """
    steps = check_count("steps", steps)
    return reported(
        *_simulate(model, key, *read_schedule(model, inputs, times, (steps,)), steps=steps)
    )


def sample_posterior(
    model: StateSpaceModel,
    ys: Any,
    key: PRNGKeyArray,
    inputs: Any = None,
    times: Any = None,
    method: Method | None = None,
) -> Float[Array, "*batch steps states"]:
    """Draw one path of the states given each series. For several, `jax.vmap` over keys.

    This is forward filtering and backward sampling (Carter and Kohn, 1994). For a
    nonlinear model, the path is from the Gaussian that `smooth` describes.
    """
    data = read_data(model, ys, inputs, times)
    return reported(*_sample_posterior(model, data, read_rule(method), key))


@partial(modes.jit, static_argnames="steps")
def _simulate(
    model: StateSpaceModel, key: PRNGKeyArray, inputs: Inputs, clock: Clock | None, steps: int
) -> tuple[Simulation, Int[Array, ""]]:
    model, inputs, clock = prepare(model, inputs, clock)
    if isinstance(model.prior, Diffuse):
        raise ValueError("A Diffuse prior has no distribution to draw from. Use a Gaussian.")
    system, status = assemble(model, blank_data(model, steps, inputs, clock))
    row = system.start.mean.size + system.rows.y.shape[-1]
    # The draws of noise take as much room again, and so do the bits behind them.
    check_fits(
        3 * steps * row * system.rows.y.dtype.itemsize, "The series", "Simulate fewer steps."
    )
    start, rows, normals, _ = jax.tree.map(lambda x: x[0], _with_draws(system, key))
    integrates = isinstance(rows.transition, Curve) and rows.transition.integration is not None

    def step(at: tuple, _gains: None, row: Rows) -> tuple[tuple, Simulation]:
        assert row.draws is not None
        (state, t, stalled), (moves, sees) = at, row[:2]
        y = moved(sees, state, _noise(sees, row.draws[: _noises(sees)]))
        noise = _noise(moves, row.draws[-_noises(moves) :])
        if not integrates:
            return (moved(moves, state, noise), t, stalled), Simulation(state, y)
        path_key = jax.random.fold_in(key, ~t)  # counting down avoids the keys that split gave
        following, stalls = move(moves, state[None], noise[None], path_key)
        return (following[0], t + 1, jnp.maximum(stalled, stalls)), Simulation(state, y)

    first = wrap(
        start.mean + draw(start.noise.factor(dense=False), normals), rows.transition.angles
    )
    carry = first, jnp.uint32(0), jnp.zeros_like(first[0])
    schedule = Schedule(fused=suits_a_kernel(system) and not integrates)
    found = loops.run(means_only(step), None, carry, rows, schedule)
    finite = jnp.isfinite(found.outputs.states[-1]).all() & jnp.isfinite(found.outputs[1]).all()
    return found.outputs, add_trouble(status[0], explain(model.is_linear, ~finite, found.carry[2]))


@jit_for_recent_shapes
def _sample_posterior(
    model: StateSpaceModel, data: Data, rule: Rule, key: PRNGKeyArray
) -> tuple[Float[Array, "*batch steps states"], Int[Array, "*batch"]]:
    problem = load(model, data, rule)
    outputs = solve(problem._replace(system=_with_draws(problem.system, key)), ["smoothed_mean"])
    status = outputs["status"]
    if isinstance(model.prior, Diffuse):
        undetermined = (status == Status.OVERFLOW) & ~jnp.isnan(outputs["log_likelihood"])
        status = jnp.where(undetermined, Status.UNDETERMINED_STATE.value, status)
    return outputs["smoothed_mean"], status


def _with_draws(system: System, key: PRNGKeyArray) -> System:
    """Add a standard normal number for each source of each step, and of the states at the ends."""
    rows, states = system.rows, system.start.mean.shape[-1]
    series, steps = rows.y.shape[:2]
    noises = _noises(rows.transition) + _noises(rows.observation)
    if system.rule is not None:
        # Each linearisation may add an error for each state and noise.
        noises += 2 * states + noises
    step_key, state_key = jax.random.split(key)
    draws = jax.random.normal(step_key, (series, steps, states + noises), rows.y.dtype)
    state_draws = jax.random.normal(state_key, (series, states), rows.y.dtype)
    if system.start.is_diffuse:
        more = jax.random.normal(jax.random.fold_in(state_key, 1), (series, states), rows.y.dtype)
        state_draws = jnp.concatenate([state_draws, more], 1)
    return system._replace(rows=rows._replace(draws=draws), last_draws=state_draws)


def _noises(part: Stage | Curve) -> int:
    assert part.noise is not None
    return part.noise.weights.shape[-1]


def _noise(part: Stage | Curve, normals: Array) -> Array:
    assert part.noise is not None
    return draw(part.noise.factor(dense=False), normals)
