"""Filter a series that arrives in parts."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxfilter.core.arrays import check_shape
from jaxfilter.core.status import reported, spoil
from jaxfilter.inference.assembly import as_observation_rows, prepare
from jaxfilter.inference.beliefs import Belief, from_parts, named_like, start_from
from jaxfilter.inference.compiling import jit_for_recent_shapes
from jaxfilter.inference.data import Data, read_data
from jaxfilter.inference.filtering import Detail, estimate, read_covariances
from jaxfilter.inference.inputs import along_steps
from jaxfilter.inference.outcome import Problem, load
from jaxfilter.inference.results import Filtered
from jaxfilter.kalman.methods import Method, Rule, read_rule
from jaxfilter.kalman.system import Start
from jaxfilter.models.parameters import PerStep, is_per_step
from jaxfilter.models.state_space import StateSpaceModel


def filter_chunk(
    model: StateSpaceModel,
    belief: Belief | None,
    ys: Any,
    inputs: Any = None,
    times: Any = None,
    method: Method | None = None,
    parallel: bool = False,
    *,
    gate: float | None = None,
    covariances: Detail = True,
) -> tuple[Belief, Filtered]:
    """The belief about the last state of a chunk, and what `filter` gives for its steps.

    Pass None for the first chunk, and after that the belief from the chunk before. `inputs`
    and `PerStep` arrays cover this chunk; later `times` begin with the last one before it.
    The chunks' log-likelihoods add up to that of the whole series.

    Examples:
        >>> import jaxfilter as jf
        >>> walk = jf.StateSpaceModel(jf.Gaussian(0, 1), jf.Linear(1, 1), jf.Linear(1, 1))
        >>> belief, _ = jf.filter_chunk(walk, None, [1])
        >>> belief, out = jf.filter_chunk(walk, belief, [2, 3])
        >>> print(*map("{:.3f}".format, out.mean[:, 0]))
        1.400 2.385
    """
    if not isinstance(belief, Belief | None):
        raise TypeError(
            f"belief must be None or come from a chunk, but is {type(belief).__name__}."
        )
    data = read_data(model, ys, inputs, times, resumed=belief is not None)
    rule = read_rule(method, gate, parallel)
    result = _filter_chunk(model, belief, data, rule, read_covariances(covariances))
    return reported(result, result[1].status)


@partial(jit_for_recent_shapes, static_argnames="covariances")
def _filter_chunk(
    model: StateSpaceModel, belief: Belief | None, data: Data, rule: Rule, covariances: Detail
) -> tuple[Belief, Filtered]:
    problem = load(model, data, rule) if belief is None else _resume(model, belief, data, rule)
    start, time = problem.system.start, len(problem.batch)
    parts = ["mean", "cov", "factor", *["directions", "evidence"] * start.is_diffuse]
    parts += ["excess"] * (start.mean.dtype != jnp.float64)
    fields = estimate(problem, covariances, extra=[f"belief_{x}" for x in parts])
    following = from_parts(**{x: jnp.take(fields.pop(f"belief_{x}"), -1, time) for x in parts})
    result = Filtered(**fields)
    if belief is None:
        return following, result

    def without_first(x: Array) -> Array:
        has_steps = x.ndim > time and x.shape[time] > 1
        return jax.lax.slice_in_dim(x, 1, None, axis=time) if has_steps else x

    return named_like(belief, following), jax.tree.map(without_first, result)


def _resume(model: StateSpaceModel, belief: Belief, data: Data, rule: Rule) -> Problem:
    """The series starts one step early, at the belief, with nothing observed."""
    model, belief, data = prepare(model, belief, data)
    ys, inputs = as_observation_rows(model, data), data.inputs
    *batch, steps, _ = ys.shape
    if data.clock is not None:
        reason = ", beginning with the last time of the chunk before"
        check_shape("times", data.clock.gaps.shape[-1:], (steps + 1,), reason=reason)

    def earlier(x: Array, axis: int) -> Array:
        return jnp.concatenate([jnp.take(x, jnp.zeros(1, int), axis), x], axis)

    def extended(x: Any) -> Any:
        return PerStep(earlier(x.value, x.batch_axes), x.batch_axes) if is_per_step(x) else x

    model = jax.tree.map(extended, model, is_leaf=is_per_step)
    inputs = along_steps(earlier, inputs, len(batch))
    problem = load(
        model, Data(earlier(ys, -2).at[..., 0, :].set(jnp.nan), inputs, data.clock), rule
    )
    size = problem.system.start.mean.shape[-1]
    check_shape("belief.mean", belief.mean.shape, (*batch, size), reason=", to follow ys")

    def one(belief: Belief) -> tuple[Start, Array]:
        start, status = start_from(model, belief)
        return start._replace(mean=spoil(start.mean, status)), status

    each = jax.tree.map(lambda x: x.reshape(math.prod(batch), *x.shape[len(batch) :]), belief)
    start, status = jax.vmap(one)(each)
    start = start._replace(mean=start.mean + 0 * problem.system.start.mean)  # keeps a fault's NaN
    system = problem.system._replace(start=start)
    return problem._replace(system=system, status=problem.status | status)
