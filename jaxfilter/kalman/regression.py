"""De Jong's (1991) augmented smoother, for diffuse states that are alike at first.

The augmented filter (`factors.augmented`) leaves no tape to go back along. But given the diffuse
part δ of the first state, the model is an ordinary one, whose means are linear in δ. So one series
is run for each direction of δ beside the data, and a regression of their innovations gives δ's
posterior. The backward passes then average over that exactly, being quadratic in δ.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxfilter.core.arrays import product
from jaxfilter.core.batching import pick
from jaxfilter.core.matrices import Flag, Matrix, Scalar, Vector, diagonal
from jaxfilter.core.rounding import epsilon, reciprocal, root
from jaxfilter.factors.factor import Factor, covariance, diffuse_factor, transform
from jaxfilter.kalman.backward import SMOOTHED
from jaxfilter.kalman.forward import TOTALS
from jaxfilter.kalman.passes import Run
from jaxfilter.kalman.score import START_MEAN, B, D, Y
from jaxfilter.kalman.system import Rows, Start, System
from jaxfilter.kernel.routines import Names, Outputs

# Less information than this about a state is what rounding leaves of none, even in float64.
_LEAST_REAL = 1e-11
_LINEAR_IN_THE_MEANS = "smoothed_mean", START_MEAN, Y, B, D
# The last two series, after one for each direction.
_ZERO, _DATA = -2, -1


class _Posterior(NamedTuple):
    """δ is `mean` + `spread`·(standard normal) + any multiple of the columns of `hidden`.

    Attributes:
        log_integral: Over δ, of the density of the data relative to that of innovations of zero.
        doubtful: Whether even all the data tell the states apart by little more than rounding.
    """

    mean: Vector
    spread: Matrix
    hidden: Matrix
    log_integral: Scalar
    doubtful: Flag


def run_regression(system: System, names: Names, run: Run) -> Outputs:
    """The totals and backward outputs of one series. `run` takes series with equal covariances."""
    one = pick(system, 0)
    scales, mean = _scales(lax.stop_gradient(one)), one.start.mean
    first = run(_with_directions(one, scales, mean, jnp.diag(scales)), ("normalised", *TOTALS))
    count = (~jnp.isnan(one.rows.y)).sum()
    posterior = _regress(first["normalised"].reshape(len(mean) + 2, -1).T, scales, count)

    outputs = {name: first[name][_DATA] for name in TOTALS}
    outputs["coarseness"] += jnp.where(posterior.doubtful, jnp.inf, 0)
    outputs["log_likelihood"] = jnp.where(
        jnp.isfinite(outputs["log_likelihood"]),
        first["log_likelihood"][_ZERO] + posterior.log_integral,
        outputs["log_likelihood"],
    )
    if backwards := tuple(name for name in names if name not in TOTALS):
        mean += posterior.mean
        if one.last_draws is not None:
            mean += product(posterior.spread, one.last_draws[len(mean) :])
        smooths = any(name in SMOOTHED for name in names)
        found = run(
            _with_directions(one, scales, mean, posterior.spread),
            tuple(dict.fromkeys([*backwards, *["smoothed_mean"] * smooths])),
        )
        outputs |= {name: _averaged(name, found[name]) for name in backwards}
        if smooths:
            added = _uncertainty(found["smoothed_mean"][:_ZERO], posterior.hidden, one)
            outputs |= {name: outputs[name] + added[name] for name in backwards if name in added}
    return {name: outputs[name][None] for name in names}


def _with_directions(system: System, scales: Vector, mean: Vector, directions: Matrix) -> System:
    """Series that start at each direction and at zero, and see zeros; then the data.

    A finite variance beside the infinite one changes nothing, but lets a sensor have no noise.
    """
    (_, noise, diffuse, *_), rows = system.start, system.rows
    count = len(scales) + 2

    def last(array: Any, others: Any = 0) -> Any:
        is_last = jnp.arange(count) == count - 1
        return jax.tree.map(
            lambda x: jnp.where(is_last.reshape(-1, *[1] * x.ndim), x, others), array
        )

    def shared(tree: Any) -> Any:
        return jax.tree.map(lambda x: x[None], tree)

    assert diffuse is not None
    noise = noise._replace(weights=noise.weights + scales**2, cov=noise.cov + jnp.diag(scales**2))
    means = last(mean, jnp.pad(directions.T, [(0, 2), (0, 0)]))
    moves, sees = (shared(x)._replace(offset=last(x.offset)) for x in rows.stages)
    return System(
        Start(means, *shared((noise, jnp.where(scales > 0, 0, diffuse)))),
        Rows(moves, sees, last(rows.y, 0 * rows.y), last(rows.draws)),
        last(system.last_draws),
    )


def _scales(system: System) -> Vector:
    """The change in each diffuse state that moves a sensor's first readings by about their noise.

    It is 0 for a state that they do not see, which stays exactly diffuse.
    """
    (moves, sees), observed = system.rows.stages, ~jnp.isnan(system.rows.y)
    diffuse = system.start.diffuse
    assert diffuse is not None and sees.sizes is not None
    wanted = jnp.minimum(observed.sum(0), diffuse.sum())

    def gather(loop: tuple) -> tuple:
        step, counts, states, cov, reach = loop
        move, see = pick((moves, sees), step)
        fresh = observed[step] & (counts < wanted)
        noise = (product(see.matrix, cov) * see.matrix).sum(1) + diagonal(see.noise.cov)
        # A regressor that starts small is measured by what it becomes.
        varies = len(sees.matrix) > 1
        slopes = product(see.sizes, abs(states)) if varies else abs(product(see.matrix, states))
        reach = jnp.maximum(reach, jnp.where(fresh[:, None], jnp.c_[slopes, root(noise)], 0))
        cov = product(move.matrix, cov, move.matrix.T) + move.noise.cov
        return step + 1, counts + fresh, product(move.matrix, states), cov, reach

    reach = jnp.zeros((len(wanted), len(diffuse) + 1), diffuse.dtype)
    loop = 0, 0 * observed.sum(0), jnp.diag(diffuse), system.start.noise.cov, reach
    reach = lax.while_loop(lambda loop: (loop[1] < wanted).any(), gather, loop)[-1]
    scales = reciprocal((reach[:, :-1] * reciprocal(reach[:, -1:])).max(0))
    return jnp.where(jnp.isfinite(scales**2), scales, 0)


def _regress(innovations: Matrix, scales: Vector, count: Array) -> _Posterior:
    """From a column for each series, in which δ is in units of `scales`."""
    innovations = jnp.where(jnp.isnan(innovations), 0, innovations)
    slopes, target = innovations[:, :_ZERO], -innovations[:, _DATA]
    size, eps, seen = len(scales), epsilon(scales), scales > 0
    # No state has more information than 1. The unseen get more, which keeps them apart.
    apart = jnp.diag(2 * (~seen).astype(scales.dtype))
    triangle = jnp.linalg.qr(jnp.vstack([lax.stop_gradient(slopes), apart]), mode="r")
    _, values, right = jnp.linalg.svd(triangle)
    known, hidden = (values > eps**0.5) & (values < 1.5), values <= eps**0.5

    # Along those axes the regression is well conditioned, and has derivatives.
    axes = right.T * jnp.where(known, 1 / values, 0)
    whitened = product(slopes, axes)
    lower = jnp.linalg.cholesky(product(whitened.T, whitened) + jnp.diag(~known))
    inverse = solve_triangular(lower, jnp.eye(size, dtype=lower.dtype), lower=True).T
    estimate = product(inverse.T, product(target, whitened))
    misfit = ((target - product(whitened, product(inverse, estimate))) ** 2).sum()
    spread = scales[:, None] * product(axes, inverse)

    # The diffuse likelihood is the limit of a prior that is equally wide in the user's units.
    first = jnp.argsort(~hidden)
    lengths = diagonal(jnp.linalg.qr((right * scales)[first].T, mode="r"))
    volume = jnp.where(seen, scales, 1) / jnp.where(hidden[first], abs(lengths), 1)
    widths = jnp.where(known, math.sqrt(2 * math.pi) / values, 1) / diagonal(lower)
    log_integral = (jnp.log(volume) + jnp.log(widths)).sum() - misfit / 2

    # The filter's rounding adds up over the steps, against what little tells the states apart.
    real = (values > _LEAST_REAL) & (jnp.arange(size) < (~seen).sum() + count)
    doubtful = real & (values < jnp.clip(100 * eps * count, eps**0.5, 0.02))
    unknown = jnp.where(hidden[:, None] & (abs(right) > eps**0.5), right * scales, 0).T
    return _Posterior(product(spread, estimate), spread, unknown, log_integral, doubtful.any())


def _averaged(name: str, each: Array) -> Array:
    """What a direction adds to a gradient is what its series has beyond the one at zero."""
    if name in (*SMOOTHED, *_LINEAR_IN_THE_MEANS):
        return each[_DATA]
    return each[_DATA] + (each[:_ZERO] - each[_ZERO]).sum(0)


def _uncertainty(paths: Float[Array, "n steps n"], hidden: Matrix, system: System) -> Outputs:
    """What δ adds to the smoother's outputs, from the path that each direction takes."""
    matrices, bases = system.rows.stages[0].matrix, paths.transpose(1, 2, 0)
    following = jnp.concatenate([bases[1:], product(matrices[-1], bases[-1])[None]])

    def step(now: Factor, index: Array) -> tuple[Factor, tuple]:
        after = transform(pick(matrices, index), now)
        return after, (covariance(now), covariance(after, now.basis))

    own, lagged = lax.cond(
        hidden.any(),
        lambda: lax.scan(step, diffuse_factor(hidden), jnp.arange(len(bases)))[1],
        lambda: (jnp.zeros_like(bases),) * 2,
    )
    finite = product(bases, bases.mT)
    unbounded = jnp.diagonal(own, 0, 1, 2)
    added = {
        "smoothed_finite": finite,
        "smoothed_cov": finite + own,
        "smoothed_variance": (bases * bases).sum(2) + unbounded,
        "lag_one_cov": product(following, bases.mT) + lagged,
    }
    if system.last_draws is not None:
        added["smoothed_mean"] = jnp.where(unbounded > 0, jnp.nan, 0)
    return added
