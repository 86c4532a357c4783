"""Many sensors with independent noise, at a cost that is linear in their number.

At each step they are collapsed into one for each state (Jungbacker and Koopman, 2015). In a
`System`, such a noise has a vector for its `cov`, and no basis.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxfilter.core import batching, xla
from jaxfilter.core.rounding import epsilon, reciprocal
from jaxfilter.factors.covariance import Noise
from jaxfilter.factors.evidence import summarise
from jaxfilter.kalman.passes import Run
from jaxfilter.kalman.score import D, H, R, Y
from jaxfilter.kalman.system import Stage, System
from jaxfilter.kernel.routines import Names, Outputs

_MOST_SHARED_SENSORS = 200
_ROWS_TO_REPAY_A_SENSOR = 100
# Outside a kernel, all steps at once would each have a copy of the matrix.
_MOST_AT_ONCE = 8192
_OF_SENSORS = "expected", "innovation"


def is_worth_collapsing(states: int, sensors: int) -> bool:
    return not xla.is_small(sensors) and sensors >= 2 * states


def separated(system: System) -> System:
    """For an observation whose noise is diagonal."""
    weights = system.rows.stages[1].noise.weights
    return _with_noise(system, Noise(weights, None, weights))  # type: ignore[arg-type]


def is_separated(system: System) -> bool:
    noise = system.rows.observation.noise
    return noise is not None and noise.basis is None


def run_expanded(system: System, names: Names, run: Run) -> Outputs:
    """With the noise as a matrix after all."""
    cov, _, weights = system.rows.stages[1].noise
    eye = jnp.eye(weights.shape[-1], dtype=weights.dtype)
    found = run(_with_noise(system, Noise(eye * cov[..., None], eye[None, None], weights)), names)
    return {name: jnp.diagonal(x, 0, -2, -1) if name == R else x for name, x in found.items()}


def run_collapsed(system: System, names: Names, run: Run) -> Outputs:
    """Unless a sensor has too little noise for that, or one settled gain would serve many rows."""
    (moves, sees), y = system.rows.stages, system.rows.y
    expands, sensors = (sees.noise.weights == 0).any(), y.shape[-1]
    fixed = jax.tree.leaves([(stage.matrix, stage.noise) for stage in (moves, sees)])
    settles = all(x.shape[:2] == (1, 1) for x in fixed) and len(system.start.noise.cov) == 1
    if settles and sensors <= min(_MOST_SHARED_SENSORS, y[..., 0].size / _ROWS_TO_REPAY_A_SENSOR):
        expands |= ~jnp.isnan(y.sum())
    collapsed = jax.jit(partial(_run_collapsed, names=names, run=run), inline=True)  # traced once

    def skipped() -> tuple[Outputs, Array]:
        return jax.tree.map(jnp.ones_like, collapsed.eval_shape(system))

    found, expands = lax.cond(expands, skipped, lambda: collapsed(system))
    return lax.cond(expands, lambda: run_expanded(system, names, run), lambda: found)


def _with_noise(system: System, noise: Noise) -> System:
    observation = system.rows.stages[1]._replace(noise=noise)
    return system._replace(rows=system.rows._replace(observation=observation))


def _run_collapsed(system: System, names: Names, run: Run) -> tuple[Outputs, Array]:
    """Also says whether the gradient has lost its digits."""
    sees, y = system.rows.stages[1], system.rows.y
    targets = y if sees.offset is None else y - sees.offset
    few = _collapse_series(sees.matrix, sees.noise.weights, targets)
    eye = jnp.eye(sees.matrix.shape[-1], dtype=y.dtype)[None, None]
    variances = few["variances"]
    sensor = Stage(few["matrix"], None, Noise(eye * variances[..., None], eye, variances))
    scored = [name for name in names if name in (Y, D, H, R)]
    inner = [name for name in names if name not in (*scored, *_OF_SENSORS)]
    inner += ["predicted_mean"] * any(name in _OF_SENSORS for name in names)
    inner += ["smoothed_mean", "smoothed_finite"] * bool(scored)
    collapsed = system._replace(rows=system.rows._replace(observation=sensor, y=few["y"]))
    found = run(collapsed, tuple(dict.fromkeys(inner)))

    if "log_likelihood" in names:
        found["log_likelihood"] += few["rest"].sum(1)
    if "predicted_mean" in found:
        kept = np.s_[:, -found["predicted_mean"].shape[1] :]
        seen = _einsum("stmn,stn->stm", sees.matrix[kept], found["predicted_mean"])
        found["expected"] = seen if sees.offset is None else seen + sees.offset[kept]
        found["innovation"] = y[kept] - found["expected"]
    blurred = jnp.array(False)
    if scored:
        scores, blurred = _sensor_scores(
            sees, targets, found["smoothed_mean"], found["smoothed_finite"]
        )
        found |= scores
    return {name: found[name] for name in names}, blurred


def _collapse_series(matrix: Array, variances: Array, y: Array) -> Outputs:
    one = batching.fused_if_small(collapse, matrix.shape[-1])
    in_turn = not xla.suits_a_kernel(matrix.shape[-1]) or matrix[0, 0].size > _MOST_AT_ONCE
    each_step = partial(batching.for_each, one, in_turn=in_turn)
    return batching.for_each(each_step, matrix, variances, y, in_turn=in_turn)


def collapse(matrix: Array, variances: Array, y: Array) -> Outputs:
    seen = ~jnp.isnan(y)
    found = summarise(matrix, jnp.where(seen, y, 0), jnp.where(seen, 1 / variances, 0))
    # What the likelihood of the few lacks of that of the many.
    few = jnp.where(jnp.isnan(found.y), 0, jnp.log(2 * math.pi * found.variances)).sum()
    many = jnp.where(seen, jnp.log(2 * math.pi * variances), 0).sum()
    rest = (few - many - found.misfit) / 2
    return {"matrix": found.matrix, "variances": found.variances, "y": found.y, "rest": rest}


def _sensor_scores(sees: Stage, y: Array, mean: Array, cov: Array) -> tuple[Outputs, Array]:
    """By Fisher's identity. That cancels for a sensor that all but fixes the state on its own."""
    matrix, seen = sees.matrix, ~jnp.isnan(y)
    precision = jnp.where(seen, reciprocal(sees.noise.weights), 0)
    costate = precision * (jnp.where(seen, y, 0) - _einsum("stmn,stn->stm", matrix, mean))
    spread = precision * _einsum("stmi,stij,stmj->stm", matrix, cov, matrix)
    each = "smj" if matrix.shape[1] == 1 else "stmj"
    slopes = _einsum(f"stm,stj->{each}", costate, mean)
    slopes -= _einsum(f"stm,stmi,stij->{each}", precision, matrix, cov)

    def like(array: Array | None, terms: Array) -> Array:
        return terms.sum(1, keepdims=True) if array is not None and array.shape[1] == 1 else terms

    own = (precision * (1 - spread)).sum(1)
    blurred = (own < epsilon(y) ** 0.25 * precision.sum(1)).any()
    return {
        Y: -costate,
        D: like(sees.offset, costate),
        H: slopes.reshape(len(mean), *matrix.shape[1:]),
        R: like(sees.noise.cov, (costate * costate - precision * (1 - spread)) / 2),
    }, blurred


def _einsum(formula: str, *operands: Array) -> Array:
    return jnp.einsum(formula, *operands, precision="highest")
