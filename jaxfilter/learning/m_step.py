"""One step of EM for a linear model (Shumway and Stoffer, 1982).

Each part of the model is a regression with Gaussian noise: of the first state on a
constant, of a state on the one before, of an observation on its state. By Fisher's
identity, the gradient of the log-likelihood holds the expected moments of that noise
(Koopman, 1993). So gaps, singular noise and diffuse states need no code here, and no
small covariance is found as the difference of large ones.
"""

from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxfilter.core.arrays import product
from jaxfilter.core.rounding import epsilon, reciprocal, root
from jaxfilter.inference.outcome import load, solve
from jaxfilter.inference.stages import matrix_shape
from jaxfilter.learning.coordinates import names_in
from jaxfilter.learning.objective import Objective, Point
from jaxfilter.models.linear import Linear
from jaxfilter.models.priors import Gaussian
from jaxfilter.models.state_space import StateSpaceModel


class _Term(NamedTuple):
    """A marked array, the log-likelihood's gradient in it, and which entries are fixed."""

    value: Array
    slope: Array
    held: np.ndarray


class _Sample(NamedTuple):
    """The smoothed regressors of a part, and which of its rows say anything."""

    used: Bool[Array, "series steps"]
    regressors: dict[str, Array]
    state_cov: Float[Array, "series steps states states"] | None = None


def maximise(objective: Objective, point: Point) -> list[Array]:
    """The marks' values after one step."""
    marks, names = objective.coordinates.marks, names_in(objective.marked)
    values = objective.coordinates.values_at(point.position)
    terms: dict[str, dict[str, _Term]] = {}
    for name, mark, value, slope in zip(names, marks, values, point.slopes, strict=True):
        path, _, field = name.rpartition(".")
        terms.setdefault(path, {})[field] = _Term(value, -slope, mark.held)

    model = objective.model(values)
    updated: dict[str, Array] = {}
    samples = _smooth(objective, model, any("matrix" in own for own in terms.values()))
    for path, own in terms.items():
        found = _regress(attrgetter(path)(model), own, samples[path.partition(".")[0]])
        updated |= {f"{path}.{field}": value for field, value in found.items()}
    return [updated[name].astype(point.position.dtype) for name in names]


def _smooth(objective: Objective, model: StateSpaceModel, needs_states: bool) -> dict[str, _Sample]:
    problem = load(model, objective.data, objective.rule)
    ys, inputs = problem.system.rows.y, objective.data.inputs
    series, steps, _ = ys.shape
    seen = ~jnp.isnan(ys).all(-1)
    # Steps after the last observation would only slow the iteration down.
    needed = jnp.arange(steps) <= jnp.where(seen, jnp.arange(steps), -1).max(1, keepdims=True)

    ones = jnp.ones((series, steps, 1), ys.dtype)
    now, cov = {"offset": ones}, None
    if inputs is not None:
        width = inputs.shape[-1] if inputs.ndim > 1 else 1
        now["control"] = ones * inputs.reshape(-1, steps, width)
    before = {name: x[:, 1:] for name, x in now.items()}
    if needs_states:
        outputs = solve(problem._replace(batch=(series,)), ["smoothed_mean", "smoothed_cov"])
        now["matrix"], cov = outputs["smoothed_mean"], outputs["smoothed_cov"]
        before["matrix"] = now["matrix"][:, :-1]
    return {
        "prior": _Sample(needed[:, :1], {"mean": ones[:, :1]}),
        "transition": _Sample(needed[:, 1:], before, None if cov is None else cov[:, :-1]),
        "observation": _Sample(seen, now, cov),
    }


def _regress(part: Linear | Gaussian, terms: dict[str, _Term], sample: _Sample) -> dict[str, Array]:
    """The M-step of one part, jointly in its marked coefficients and its covariance."""
    names = sorted(terms.keys() - {"cov"}, key=lambda name: (name != "matrix", name))
    driving, size = getattr(part, "driving", None), _count_noises(part)
    updated, explained = {}, None
    if names:
        widths = {name: sample.regressors[name].shape[-1] for name in names}
        slope = jnp.hstack([terms[x].slope.reshape(-1, widths[x]) for x in names])
        held = np.hstack([terms[x].held.reshape(-1, widths[x]) for x in names])
        noise = _sandwich(driving, _as_matrix(part.cov, size))
        pull = _solve_normal_equations(_second_moments(sample, names), noise, slope, held)
        changes = jnp.split(product(noise, pull), np.cumsum([*widths.values()])[:-1], axis=1)
        for name, change in zip(names, changes, strict=True):
            updated[name] = terms[name].value + change.reshape(terms[name].value.shape)
        explained = _sandwich(None if driving is None else driving.T, product(slope, pull.T))
    if "cov" in terms:
        updated["cov"] = _update_covariance(terms["cov"], explained, size, sample.used.sum())
    return updated


def _second_moments(sample: _Sample, names: list[str]) -> Float[Array, "k k"]:
    """The expected sum of z·zᵀ, for the regressors z, of which the state comes first."""
    rows = jnp.concatenate([sample.regressors[name] for name in names], -1)
    rows = jnp.where(sample.used[..., None], rows, 0).reshape(-1, rows.shape[-1])
    moments = product(rows.T, rows)
    if "matrix" not in names or sample.state_cov is None:
        return moments
    spread = jnp.where(sample.used[..., None, None], sample.state_cov, 0).sum((0, 1))
    return moments + jnp.pad(spread, (0, len(moments) - len(spread)))


def _solve_normal_equations(moments: Array, noise: Array, slope: Array, held: np.ndarray) -> Array:
    """The change in the coefficients is `noise` times this.

    Lagrange multipliers keep the fixed entries still, with no inverse of a singular noise.
    """
    inverse = _pseudoinverse(moments)
    pull = product(slope, inverse)
    if not held.any():
        return pull
    rows, columns = np.nonzero(held)
    coupling = noise[rows][:, rows] * inverse[columns][:, columns]
    multipliers = product(_pseudoinverse(coupling), product(noise, pull)[rows, columns])
    return pull - product(jnp.zeros_like(slope).at[rows, columns].set(multipliers), inverse)


def _update_covariance(term: _Term, explained: Array | None, size: int, count: Array) -> Array:
    """The mean square of the noise, less what the new coefficients explain of it."""
    cov, change = term.value, 2 * term.slope
    if explained is not None:
        change -= [jnp.trace, jnp.diagonal, lambda x: (x + x.T) / 2][cov.ndim](explained)
    multiply = product if cov.ndim == 2 else jnp.multiply
    count = jnp.maximum(count, 1).astype(cov.dtype) * (size if cov.ndim == 0 else 1)
    # A hair short of the full step, so that rounding leaves a collapsing variance positive.
    share = 1 - epsilon(cov) ** (2 / 3)
    return jnp.where(term.held, cov, cov + multiply(multiply(cov, change) * (share / count), cov))


def _count_noises(part: Linear | Gaussian) -> int:
    if isinstance(part, Gaussian):
        return part.mean.size
    if part.driving is not None:
        return jax.tree.leaves(part.driving)[0].shape[-1]
    return matrix_shape("part", part, "rows")[0]


def _sandwich(outer: Array | None, inner: Array) -> Array:
    return inner if outer is None else product(product(outer, inner), outer.T)


def _as_matrix(cov: Any, size: int) -> Float[Array, "size size"]:
    return cov if cov.ndim == 2 else cov * jnp.eye(size, dtype=cov.dtype)


def _pseudoinverse(gram: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """Scaled first, so that what counts as singular does not depend on units."""
    scale = reciprocal(root(jnp.diagonal(gram)))
    scaled = jnp.linalg.pinv(gram * scale * scale[:, None], hermitian=True)
    return scaled * scale * scale[:, None]
