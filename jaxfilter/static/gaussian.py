"""Tools for one Gaussian, as `jaxfilter.gaussian`. A covariance may be singular."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxfilter.core.arrays import as_float_array, check_count, check_shape, product
from jaxfilter.core.labels import (
    Names,
    check_same_order,
    follow,
    follow_columns,
    follow_square,
    labels_of,
    names_of,
    with_names,
)
from jaxfilter.core.status import Status, first_of, flag, reported, spoil
from jaxfilter.factors.covariance import Noise, factor_diagonal
from jaxfilter.factors.factor import differentiate_densely, finite_covariance
from jaxfilter.inference.assembly import common_type
from jaxfilter.inference.fields import factor_rows, or_number
from jaxfilter.kalman.halves import correct, observe
from jaxfilter.kalman.system import Stage
from jaxfilter.kernel import modes
from jaxfilter.models.parameters import without_marks
from jaxfilter.models.priors import Gaussian
from jaxfilter.montecarlo.drawing import drawn
from jaxfilter.static.rows import (
    in_blocks,
    in_range,
    read_rows,
    read_weights,
    relative_weights,
    sum_blocks,
)
from jaxfilter.static.whitening import inverse_root

__all__ = [
    "Information",
    "add",
    "affine",
    "condition",
    "fit",
    "from_information",
    "fuse",
    "log_density",
    "marginal",
    "sample",
    "to_information",
]

_WORDING = {
    Status.NONFINITE_PRIOR: "A Gaussian's mean or cov holds NaN or an infinite value.",
    Status.ASYMMETRIC_PRIOR: "A Gaussian's cov is not symmetric.",
    Status.INDEFINITE_PRIOR: "A Gaussian's cov has a negative variance in some direction.",
    Status.INFINITE_DATA: "A value is infinite. Mark a missing one with NaN.",
    Status.UNIDENTIFIABLE: "The values contradict each other where they have no variance.",
    Status.SINGULAR: "The matrix is not symmetric and positive definite, so it has no inverse.",
}
_reported = partial(reported, wording=_WORDING)


class Information(NamedTuple):
    """A Gaussian as `matrix` = cov⁻¹ and `vector` = cov⁻¹·mean. Independent evidence adds up."""

    vector: Float[Array, " n"]
    matrix: Float[Array, "n n"]

    def __add__(self, other: "Information") -> "Information":  # type: ignore[override]
        return Information(self.vector + other.vector, self.matrix + other.matrix)


def fit(x: Any, weights: Any = None) -> Gaussian:
    """The maximum-likelihood Gaussian of [rows, d] or [rows], whose covariance has the divisor N.

    Examples:
        >>> import jaxfilter as jf
        >>> found = jf.gaussian.fit([1, 3])
        >>> print(found.mean, found.cov)
        [2.] [[1.]]
    """
    rows = read_rows(x)
    found = _reported(*_fit(rows, read_weights(in_range(weights), len(rows), x)))
    return with_names(found, names_of(x, axis=1))


def log_density(gaussian: Gaussian, x: Any) -> Float[Array, "..."]:
    """At each point of [..., n]. A NaN is a component that is left out.

    If `cov` is singular, this is the density of the first components that span it, and -inf
    outside their span.
    """
    x = follow_columns(x, checked(gaussian).names, source="the Gaussian")
    return _reported(*_log_density(gaussian, as_float_array(x, "x")))


def sample(gaussian: Gaussian, key: PRNGKeyArray, count: int) -> Float[Array, "count n"]:
    return _reported(*_sample(gaussian, key, check_count("count", count, 2 * _size(gaussian))))


def marginal(gaussian: Gaussian, indices: Sequence[int]) -> Gaussian:
    """Of the listed components, in that order."""
    chosen = _read_indices(gaussian, indices)
    found = affine(gaussian, np.eye(_size(gaussian), dtype=np.float32)[[*chosen]])
    return with_names(found, _names_at(gaussian, chosen))


def condition(gaussian: Gaussian, indices: Sequence[int], values: Any) -> Gaussian:
    """Of the other components, given `values` for the listed ones.

    For a joint Gaussian of unknowns and data, this is the MMSE estimate with its covariance.

    Examples:
        >>> import jaxfilter as jf
        >>> given = jf.gaussian.condition(jf.Gaussian([0, 0], [[2, 1], [1, 1]]), [1], [3])
        >>> print(f"{given.mean[0]:.2f} {given.cov[0, 0]:.2f}")
        3.00 1.00
    """
    known = _read_indices(gaussian, indices)
    if len(set(known)) < len(known) or len(known) == _size(gaussian):
        raise ValueError(
            f"indices must list some components once, and leave some, but is {indices}."
        )
    values = follow(values, _names_at(gaussian, known), "values", "the Gaussian")
    found = _reported(*_condition(gaussian, as_float_array(values, "values"), known))
    return with_names(found, _names_at(gaussian, np.delete(np.arange(_size(gaussian)), known)))


def affine(gaussian: Gaussian, matrix: Any, offset: Any = 0) -> Gaussian:
    """Of matrix·x + offset. A number for `matrix` scales every component."""
    matrix = follow(matrix, checked(gaussian).names, "matrix", "the Gaussian", axis=1)
    names, matrix = names_of(matrix), as_float_array(matrix, "matrix")
    names = names or (gaussian.names if matrix.shape[:1] == matrix.shape[1:] else None)
    offset = as_float_array(follow(offset, names, "offset", "the result"), "offset")
    return with_names(_reported(*_affine(gaussian, matrix, offset)), names)


def add(first: Gaussian, *others: Gaussian) -> Gaussian:
    """Of the sum of independent vectors."""
    return _combined(_add, [first, *others])


def fuse(first: Gaussian, *others: Gaussian) -> Gaussian:
    """Combine independent estimates of one vector, which is to add their information.

    It inverts no covariance, so an estimate may be exact in some directions.

    Examples:
        >>> import jaxfilter as jf
        >>> both = jf.gaussian.fuse(jf.Gaussian(0, 1), jf.Gaussian(4, 3))
        >>> print(f"{both.mean[0]:.2f} {both.cov[0, 0]:.2f}")
        1.00 0.75
    """
    return _combined(_fuse, [first, *others])


def to_information(gaussian: Gaussian) -> Information:
    return _reported(*_to_information(checked(gaussian)))


def from_information(information: Information) -> Gaussian:
    vector, matrix = information
    matrix = follow_square(matrix, labels_of(vector), "information.matrix", "its vector")
    vector, matrix = (as_float_array(x, "information") for x in (vector, matrix))
    check_shape("information.matrix", matrix.shape, (vector.size,) * 2)
    return _reported(*_from_information(vector.ravel(), matrix))


def read(gaussian: Gaussian, *others: Any) -> tuple[Float[Array, " n"], Noise, Int[Array, ""]]:
    """The mean, the factored covariance and the faults, in its common type with `others`."""
    gaussian, size = without_marks(checked(gaussian)), _size(gaussian)
    mean, cov = (x.astype(common_type((gaussian, others))) for x in (gaussian.mean, gaussian.cov))
    check_shape("cov", cov.shape, (size, size), (size,), (), reason=f" for a mean of {size}")
    noise, defects = factor_rows("prior", cov[None, None], size)
    finite = jnp.isfinite(mean).all() & jnp.isfinite(cov).all()
    status = first_of(flag(Status.NONFINITE_PRIOR, ~finite), defects[0])
    return spoil(mean.ravel(), status), jax.tree.map(lambda x: x[0, 0], noise), status


def checked(gaussian: Any) -> Gaussian:
    if not isinstance(gaussian, Gaussian):
        raise TypeError(f"This needs a Gaussian, but was given {type(gaussian).__name__}.")
    return gaussian


def _size(gaussian: Gaussian) -> int:
    mean = without_marks(checked(gaussian).mean)
    check_shape("mean", mean.shape, ("n",), (), reason=". For several Gaussians, use jax.vmap")
    return mean.size


def _read_indices(gaussian: Gaussian, indices: Any) -> tuple[int, ...]:
    chosen, size = np.atleast_1d(indices), _size(gaussian)
    if (
        chosen.ndim != 1
        or chosen.dtype.kind not in "iu"
        or ((chosen < -size) | (chosen >= size)).any()
    ):
        raise ValueError(f"indices must list components from 0 to {size - 1}, but is {indices}.")
    return tuple((chosen % size).tolist())


def _names_at(gaussian: Gaussian, indices: Any) -> Names:
    return gaussian.names and tuple(gaussian.names[i] for i in indices)


def _combined(combine: Callable, gaussians: list[Gaussian]) -> Gaussian:
    names = {f"Gaussian {i + 1}": checked(x).names for i, x in enumerate(gaussians)}
    check_same_order(names)
    return with_names(_reported(*combine(gaussians)), next(filter(None, names.values()), None))


def _read_alike(gaussians: list[Gaussian]) -> tuple[list[Array], list[Noise], Int[Array, ""]]:
    means, noises, statuses = zip(*(read(x, gaussians) for x in gaussians), strict=True)
    for mean in means:
        check_shape("A mean", mean.shape, means[0].shape, reason=", as the first has")
    return [*means], [*noises], first_of(*statuses)


def _observe(
    mean: Array, noise: Noise, matrix: Array, error: Noise | None, y: Float[Array, "m points"]
) -> tuple[Array, Array, Array]:
    """The core's update on each point: its means, its covariance, and its log-densities."""
    error = factor_diagonal(jnp.zeros_like(matrix[:, 0]))[0] if error is None else error

    def run(mean: Array, noise: Noise, stage: Stage, y: Array, dense: bool) -> tuple[Array, ...]:
        update = observe(noise.factor(dense), stage, ~jnp.isnan(y[:, 0]), dense, householder=True)
        found = jax.vmap(partial(correct, mean, update.gain, stage.at(mean)), 1, -1)(y)
        density = jnp.where(found.impossible > 0, -jnp.inf, found.log_likelihood)
        return found.mean, finite_covariance(update.filtered), density

    return differentiate_densely(run, mean, noise, Stage(matrix, None, error), y.astype(mean.dtype))


def _concluded(mean: Array, cov: Array, density: Array, status: Array) -> tuple[Gaussian, Array]:
    status = first_of(status, flag(Status.UNIDENTIFIABLE, jnp.isneginf(density).any()))
    return Gaussian(spoil(mean, status), cov), status


@modes.jit
def _fit(x: Array, weights: Array | None) -> tuple[Gaussian, Array]:
    dtype = common_type(x)
    weights, _, status = relative_weights(jnp.ones(len(x)) if weights is None else weights)
    weights = weights.astype(dtype)
    shares, offsets = weights / weights.sum(), (x - jax.lax.stop_gradient(x[0])).astype(dtype)
    rough = jax.lax.stop_gradient(product(shares, offsets))

    def sums(block: Array, shares: Array) -> tuple[Array, Array]:
        block -= rough[:, None]
        return (block * shares).sum(1), product(block * shares, block.T)

    width = x.shape[1]
    shift, second = sum_blocks(
        sums, in_blocks(offsets, width), in_blocks(shares, width, "constant")
    )
    mean = jax.lax.stop_gradient(x[0]) + (rough + shift)
    cov = (second + second.T) / 2 - shift[:, None] * shift
    status = first_of(status, flag(Status.INVALID_SAMPLES, ~jnp.isfinite(cov).all()))
    return Gaussian(spoil(mean, status), cov), status


@modes.jit
def _log_density(gaussian: Gaussian, x: Array) -> tuple[Array, Array]:
    mean, noise, status = read(gaussian, x)
    x = x[..., None] if len(mean) == 1 and (x.ndim < 2 or x.shape[-1] != 1) else x
    check_shape("x", x.shape, (*x.shape[:-1], len(mean)))
    points = x.reshape(-1, len(mean))

    def densities(points: Array) -> Array:
        return _observe(mean, noise, jnp.eye(len(mean), dtype=mean.dtype), None, points.T)[2]

    def one_by_one() -> Array:
        return jax.lax.map(lambda point: densities(point[None])[0], points)

    found = jax.lax.cond(jnp.isnan(points).any(), one_by_one, lambda: densities(points))
    return jnp.where(jnp.isinf(x).any(-1), -jnp.inf, found.reshape(x.shape[:-1])), status


@partial(modes.jit, static_argnames="count")
def _sample(gaussian: Gaussian, key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
    mean, noise, status = read(gaussian)
    return mean + drawn(noise, key, count), status


@partial(modes.jit, static_argnames="known")
def _condition(gaussian: Gaussian, values: Array, known: tuple[int, ...]) -> tuple[Gaussian, Array]:
    mean, noise, status = read(gaussian, values)
    check_shape("values", values.shape, *or_number((len(known),)))
    picks, others = (
        np.eye(len(mean), dtype=mean.dtype)[[*known]],
        np.delete(np.arange(len(mean)), known),
    )
    mean, cov, density = _observe(mean, noise, jnp.asarray(picks), None, values.reshape(-1, 1))
    status |= flag(Status.INFINITE_DATA, jnp.isinf(values).any())
    return _concluded(mean[others, 0], cov[others][:, others], density, status)


@modes.jit
def _affine(gaussian: Gaussian, matrix: Array, offset: Array) -> tuple[Gaussian, Array]:
    mean, noise, status = read(gaussian, matrix, offset)
    check_shape("matrix", matrix.shape, ("outputs", len(mean)), ())
    matrix = matrix if matrix.ndim else matrix * jnp.eye(len(mean), dtype=mean.dtype)
    check_shape("offset", offset.shape, (len(matrix),), ())
    cov = product(product(matrix, noise.cov), matrix.T)
    # A variance that cancels must not round to below zero.
    cov = jnp.where(jnp.eye(len(cov), dtype=bool) & (cov < 0), 0, (cov + cov.T) / 2)
    return Gaussian(product(matrix, mean) + offset, cov), status


@modes.jit
def _add(gaussians: list[Gaussian]) -> tuple[Gaussian, Array]:
    means, noises, status = _read_alike(gaussians)
    return Gaussian(sum(means), sum(noise.cov for noise in noises)), status


@modes.jit
def _fuse(gaussians: list[Gaussian]) -> tuple[Gaussian, Array]:
    means, noises, status = _read_alike(gaussians)

    def absorb(belief: Gaussian, other: tuple[Array, Noise]) -> tuple[Gaussian, Array]:
        (mean, noise, _), (y, error) = read(belief), other
        eye = jnp.eye(len(y), dtype=y.dtype)
        mean, cov, density = _observe(mean, noise, eye, error, y[:, None])
        return Gaussian(mean[:, 0], cov), density

    others = jax.tree.map(lambda *x: jnp.stack(x)[1:], *zip(means, noises, strict=True))
    fused, densities = jax.lax.scan(absorb, Gaussian(means[0], noises[0].cov), others)
    return _concluded(fused.mean, fused.cov, densities, status)


def _solve(vector: Array, matrix: Array) -> tuple[Array, Array, Int[Array, ""]]:
    inverse, sound = inverse_root(matrix)
    status = flag(Status.SINGULAR, ~sound)
    inverse = spoil(inverse, status)
    return product(inverse.T, product(inverse, vector)), product(inverse.T, inverse), status


@modes.jit
def _to_information(gaussian: Gaussian) -> tuple[Information, Array]:
    mean, noise, status = read(gaussian)
    vector, matrix, singular = _solve(mean, noise.cov)
    return Information(vector, matrix), first_of(status, singular)


@modes.jit
def _from_information(vector: Array, matrix: Array) -> tuple[Gaussian, Array]:
    mean, cov, status = _solve(vector, matrix)
    return Gaussian(mean, cov), status
