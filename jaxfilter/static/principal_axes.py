"""Find the directions of greatest variance, by the solver that suits the shape of the table."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxfilter.core.arrays import is_traced, product
from jaxfilter.core.rounding import epsilon, reciprocal, root
from jaxfilter.kernel import modes
from jaxfilter.static.scatter import Scatter, host_blocks, rough_mean, scatter_of, scatter_of_blocks

SOLVERS = "auto", "tall", "wide", "randomised"
_EXTRA_DIRECTIONS = 10
_MOST_ITERATIONS = 30
# Entries this close in size count as equal, so that rounding never picks a sign.
_TIE = 1e-3


class Task(NamedTuple):
    """The first `wanted` axes must be accurate. If `complete`, the others are kept too."""

    wanted: int
    centre: bool
    standardise: bool
    solver: str
    complete: bool = False


class Axes(NamedTuple):
    """The axes of (x − origin − shift) / scale, whose variances sum to `total`."""

    origin: Float[Array, " d"]
    shift: Float[Array, " d"]
    scale: Float[Array, " d"]
    variances: Float[Array, " k"]
    components: Float[Array, "k d"]
    total: Float[Array, ""]
    rest: Float[Array, ""]  # the variance beyond these axes


def axes_of(x: Float[Array, "rows d"], task: Task) -> Axes:
    origin = jnp.asarray(rough_mean(x)) if task.centre else jnp.zeros_like(x[0])
    narrowest = min(x.shape)
    # An iteration costs about as much as this share of an exact solution.
    iterations = min(narrowest // (4 * (task.wanted + _EXTRA_DIRECTIONS)), _MOST_ITERATIONS)
    if task.solver == "tall" or (task.solver == "auto" and is_tall(x.shape, task.wanted)):
        return _tall(partial(scatter_of, x, origin), task)._replace(origin=origin)

    shift = (x - origin).mean(0) if task.centre else origin
    spreads = jnp.square(x - origin - shift).sum(0) / (len(x) - 1)
    scale = _scale(spreads, task)
    table, total = (x - origin - shift) / scale, (spreads / scale / scale).sum()

    def exact() -> tuple[Array, Array, Array]:
        if task.solver == "wide" or len(x) < x.shape[1]:
            return _wide(table, task)
        found = _tall(
            partial(scatter_of, table, 0 * origin), Task(task.wanted, False, False, "tall")
        )
        return found.variances, found.components, found.rest

    if task.solver == "randomised":
        found = _randomised(table, total, task.wanted, _MOST_ITERATIONS, hurried=False)[0]
    elif task.solver == "auto" and _may_iterate(x.shape, task.wanted):
        quick, converged = _randomised(table, total, task.wanted, iterations, hurried=True)
        found = lax.cond(converged, lambda: quick, exact)
    else:
        found = exact()
    return Axes(origin, shift, scale, found[0], found[1], total, found[2])


def axes_of_host_table(x: np.ndarray, origin: np.ndarray, task: Task, dtype: DTypeLike) -> Axes:
    """As the tall solver, but a block at a time: copying it whole would take longer."""
    return _tall(lambda basis: scatter_of_blocks(host_blocks([x]), origin, basis, dtype), task)


def axes_of_stream(
    first: np.ndarray,
    others: Iterable[np.ndarray],
    origin: np.ndarray,
    task: Task,
    dtype: DTypeLike,
) -> tuple[Axes, int]:
    """With the number of rows. In one pass, so the first block has to find the basis."""
    basis, back = _conditioning(scatter_of_blocks([first], origin, None, dtype), task)
    scatter = scatter_of_blocks(itertools.chain([first], others), origin, basis, dtype)
    return _by_singular_values(scatter, back, task), int(scatter.rows)


def is_tall(shape: tuple[int, ...], count: int) -> bool:
    return shape[0] >= shape[1] and not _may_iterate(shape, count)


def signed(components: Float[Array, "k d"]) -> Float[Array, "k d"]:
    """The largest entry of each is made positive; of several that tie, the first."""
    sizes = abs(components)
    first = jnp.argmax(sizes >= (1 - _TIE) * sizes.max(1, keepdims=True), 1, keepdims=True)
    return jnp.where(jnp.take_along_axis(components, first, 1) < 0, -components, components)


def _may_iterate(shape: tuple[int, ...], count: int) -> bool:
    return min(shape) >= 24 * (count + _EXTRA_DIRECTIONS)


def _tall(scatter_in: Callable[[Array | None], Scatter], task: Task) -> Axes:
    """Products lose half the digits of a small variance, which a second pass then recovers."""
    scatter = scatter_in(None)
    axes, blurred = _by_eigenvalues(scatter, task)

    def again() -> Axes:
        basis, back = _conditioning(scatter, task)
        return _by_singular_values(scatter_in(basis), back, task)

    if is_traced(blurred):
        return lax.cond(blurred, again, lambda: axes)
    return again() if blurred else axes


@partial(modes.jit, static_argnames="task")
def _by_eigenvalues(scatter: Scatter, task: Task) -> tuple[Axes, Bool[Array, ""]]:
    cov = scatter.covariance(task.centre)
    scale = _scale(jnp.diagonal(cov), task)
    variances, vectors = jnp.linalg.eigh(cov / scale / scale[:, None])
    variances, mean = jnp.maximum(variances[::-1], 0), scatter.total / scatter.rows
    return _leading(mean, scale, variances, vectors.T[::-1], task), _is_blurred(variances, task)


def _is_blurred(variances: Array, task: Task) -> Bool[Array, ""]:
    """Whether the last that is wanted, or the sum of the rest, is small beside the first."""
    rest = variances[task.wanted :]
    least = jnp.minimum(variances[: task.wanted][-1], rest.sum() if len(rest) else jnp.inf)
    return least < epsilon(variances) ** 0.4 * variances[0]


@partial(modes.jit, static_argnames="task")
def _conditioning(scatter: Scatter, task: Task) -> tuple[Array, Array]:
    """A basis in which the columns are all but uncorrelated, and its inverse."""
    cov = jnp.nan_to_num(scatter.covariance(task.centre))
    std = _std(jnp.diagonal(cov))
    vectors = jnp.linalg.eigh(cov / std / std[:, None])[1]
    return vectors / std[:, None], vectors.T * std


@partial(modes.jit, static_argnames="task")
def _by_singular_values(scatter: Scatter, back: Float[Array, "d d"], task: Task) -> Axes:
    cov = scatter.covariance(task.centre)
    std = root(jnp.diagonal(cov))
    correlations = cov * reciprocal(std) * reciprocal(std)[:, None]
    # Mere rounding may have left a direction that has no variance with a negative one.
    values, vectors = jnp.linalg.eigh(correlations)
    table = product((vectors * root(values)).T * std, back)
    scale = _scale(jnp.square(table).sum(0), task)
    mean = product(scatter.total / scatter.rows, back)
    return _leading(mean, scale, *_singular(table / scale), task)


def _singular(table: Array) -> tuple[Array, Array]:
    """The squared singular values, or zero for those that are mere rounding, and the components."""
    lengths = jnp.linalg.norm(table, axis=0)
    # With its columns in falling order, a table in mixed units keeps its small values.
    order = jnp.argsort(-lengths)
    left, values, _ = jnp.linalg.svd(table[:, order].T, full_matrices=False)
    components = left.T[:, jnp.argsort(order)]
    noise = 8 * epsilon(table) * product(abs(components), lengths)
    return lax.cummin(jnp.where(values <= noise, 0, values) ** 2), components


def _leading(mean: Array, scale: Array, variances: Array, components: Array, task: Task) -> Axes:
    kept, zero = len(variances) if task.complete else task.wanted, jnp.zeros_like(mean)
    shift = mean if task.centre else zero
    sums = variances.sum(), variances[kept:].sum()
    return Axes(zero, shift, scale, variances[:kept], components[:kept], *sums)


def _scale(spreads: Float[Array, " d"], task: Task) -> Float[Array, " d"]:
    return _std(spreads) if task.standardise else jnp.ones_like(spreads)


def _std(variances: Array) -> Array:
    return jnp.sqrt(jnp.where(variances <= 0, 1, variances))


def _wide(table: Float[Array, "rows d"], task: Task) -> tuple[Array, Array, Array]:
    """The products of the rows give the scores, and those give the components."""
    rows, most = len(table), min(table.shape)
    # Centring leaves one direction with no variance, which takes no second pass to find.
    rank, kept = min(rows - task.centre, most), most if task.complete else task.wanted
    squares, scores = jnp.linalg.eigh(product(table, table.T))
    squares = jnp.maximum(squares[::-1][:most], 0)

    def carefully() -> tuple[Array, Array]:
        squares, components = _singular(table)
        return squares, components[:kept]

    squares, components = lax.cond(
        _is_blurred(squares[:rank], task),
        carefully,
        lambda: (squares, jnp.linalg.qr(product(scores.T[::-1][:kept], table).T)[0].T),
    )
    variances = jnp.where(jnp.arange(most) < rank, squares / (rows - 1), 0)
    return variances[:kept], components, variances[kept:].sum()


def _randomised(
    table: Float[Array, "rows d"], total: Array, count: int, most: int, hurried: bool
) -> tuple[tuple[Array, Array, Array], Bool[Array, ""]]:
    """Subspace iteration from a random start (Halko, Martinsson and Tropp, 2011).

    Also says whether it converged. If `hurried`, it gives up once it is seen to be too slow.
    """
    width, eps = min(count + _EXTRA_DIRECTIONS, *table.shape), epsilon(table)
    tolerance = eps**0.6

    def step(loop: tuple) -> tuple:
        done, following, _, _, error, _ = loop
        basis = jnp.linalg.qr(following)[0]
        scores, values, turn = jnp.linalg.svd(product(table, basis), full_matrices=False)
        following, components = product(scores.T, table).T, product(turn, basis.T)
        values = jnp.where(values <= 16 * eps * values[0], 0, values)
        missed = (following.T * reciprocal(values)[:, None] - components)[:count]
        errors = jnp.where(values[:count] > 0, jnp.linalg.norm(missed, axis=1), 0)
        return done + 1, following, values[:count], components[:count], errors.max(), error

    def is_worth_more(loop: tuple) -> Any:
        done, *_, error, earlier = loop
        hopeful = (done < 3) | (error * (error / earlier) ** (most - done) < tolerance)
        return (done < most) & (error > tolerance) & (hopeful | (not hurried))

    start = jax.random.normal(jax.random.key(0), (table.shape[1], width), table.dtype)
    unknown = jnp.full((), jnp.inf, table.dtype)
    loop = 0, start, start[:count, 0], start.T[:count], unknown, unknown
    _, _, values, components, error, _ = lax.while_loop(is_worth_more, step, loop)
    variances = values * (values / (len(table) - 1))
    rest = lax.cond(
        total - variances.sum() < eps**0.4 * total,
        lambda: (
            jnp.square(table - product(product(table, components.T), components)).sum()
            / (len(table) - 1)
        ),
        lambda: total - variances.sum(),
    )
    return (variances, components, rest), (error <= tolerance) & (values[-1] > eps**0.5 * values[0])
