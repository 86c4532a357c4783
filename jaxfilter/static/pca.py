"""Principal component analysis."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfilter.core import xla
from jaxfilter.core.arrays import (
    as_float_array,
    as_real_array,
    check_count,
    check_shape,
    is_traced,
    product,
)
from jaxfilter.core.labels import Names, follow, follow_columns, names_of, with_names
from jaxfilter.core.rounding import epsilon, reciprocal, root
from jaxfilter.core.status import Status, flag, reported, spoil
from jaxfilter.kernel import modes
from jaxfilter.kernel.modes import unchecked
from jaxfilter.static.principal_axes import (
    SOLVERS,
    Axes,
    Task,
    axes_of,
    axes_of_host_table,
    axes_of_stream,
    is_tall,
    signed,
)
from jaxfilter.static.rows import as_rows, in_order_of
from jaxfilter.static.scatter import host_blocks, rough_mean

_WORDING = {
    Status.INVALID_SAMPLES: (
        "x holds NaN, an infinite value, or one whose square overflows. For missing values, use "
        "probabilistic_pca."
    )
}


class PCA(eqx.Module):
    """The principal components of (x − mean) / scale.

    Attributes:
        components: Orthonormal rows. The largest entry of each is positive.
        explained_variance: Along each, with the divisor N − 1.
        residual_variance: Along all other directions. N − 1 times this is the squared error
            of the best approximation of this rank.
        count: How many components there are. Under a transformation, those that a share of
            variance does not need are rows of zeros.
        names: Of the columns, if `x` was a DataFrame.
    """

    components: Float[Array, "k d"]
    explained_variance: Float[Array, " k"]
    residual_variance: Float[Array, ""]
    mean: Float[Array, " d"]
    scale: Float[Array, " d"]
    count: Int[Array, ""]
    status: Int[Array, ""]
    whiten: bool = eqx.field(static=True)
    _mean_rest: Float[Array, " d"] = eqx.field(repr=False)  # what `mean` rounds away
    names: Names = eqx.field(static=True, default=None, repr=False)

    @property
    @unchecked
    def explained_variance_ratio(self) -> Float[Array, " k"]:
        total = self.explained_variance.sum(-1) + self.residual_variance
        return self.explained_variance * reciprocal(total)[..., None]

    def transform(self, x: Any) -> Float[Array, "... k"]:
        """The scores of [..., d]. Whitened, those along a direction with no variance are zero."""
        return _scores(self, self._offsets(x))

    def inverse_transform(self, scores: Any) -> Float[Array, "... d"]:
        scores = as_float_array(scores, "scores")
        check_shape("scores", scores.shape, (*scores.shape[:-1], len(self.components)))
        return _points(self, scores)

    def reconstruct(self, x: Any) -> Float[Array, "... d"]:
        """The nearest point that the components span: for the data, their best approximation."""
        return in_order_of(x, _points(self, self.transform(x)), self.names)

    def squared_error(self, x: Any) -> Float[Array, "..."]:
        """Of `reconstruct` for each row, in units of `scale`."""
        return _squared_error(self, self._offsets(x))

    @unchecked
    def _offsets(self, x: Any) -> Array:
        x, size = as_real_array(follow_columns(x, self.names), "x"), len(self.mean)
        x = x[:, None] if size == 1 == x.ndim else x
        check_shape("x", x.shape, (*x.shape[:-1], size))
        if isinstance(x, jax.Array) or is_traced(self):
            return x - self.mean
        return jnp.asarray(x - np.asarray(self.mean))


def pca(
    x: Any,
    components: int | float | None = None,
    *,
    centre: bool = True,
    standardise: bool = False,
    whiten: bool = False,
    solver: str = "auto",
) -> PCA:
    """The directions in which the rows of `x` vary most.

    Args:
        x: [rows, d], or an iterator of such chunks, which is read once.
        components: How many to keep, or a share of the variance to reach, such as 0.95.
        centre: If False, the subspace passes through the origin.
        standardise: Whether to divide each column by its standard deviation first.
        whiten: Whether `transform` gives scores of unit variance.
        solver: "tall" and "wide" are exact, and "randomised" takes at most 30 iterations.
            "auto" picks by the shape, and keeps a randomised result only if it converged.

    Examples:
        >>> import jaxfilter as jf
        >>> found = jf.pca([[0, 0], [3, 4], [6, 8]], 1)
        >>> print(*map("{:.1f}".format, [*found.components[0], *found.explained_variance]))
        0.6 0.8 25.0
    """
    if solver not in SOLVERS:
        raise ValueError(f"solver must be one of {SOLVERS}, but is {solver!r}.")
    share = components if isinstance(components, float | np.floating) else None
    if share is not None and not 0 < share <= 1:
        raise ValueError(f"components must be an integer or a share up to 1, but is {share}.")
    count = 0 if components is None or share else check_count("components", components)
    task = Task(count, bool(centre), bool(standardise), solver)

    if isinstance(x, Iterator):
        result = _from_chunks(x, task, share, bool(whiten))
    else:
        names, x = names_of(x, axis=1), as_rows(as_real_array(x, "x"))
        task = task._replace(wanted=_checked_count(count, *x.shape))
        read = _from_array if isinstance(x, jax.Array) else _from_host
        result = with_names(read(x, task, share, bool(whiten)), names)
    reported(result, result.status, wording=_WORDING)
    return result if share is None or is_traced(result) else _trimmed(result, int(result.count))


def _checked_count(count: int, rows: int, size: int) -> int:
    if rows < 2:
        raise ValueError("x has one row, but a variance needs at least two.")
    if count > min(rows, size):
        raise ValueError(
            f"components is {count}, but x has {rows} rows and {size} columns, which allow at "
            f"most {min(rows, size)}."
        )
    return count or min(rows, size)


@partial(modes.jit, static_argnames=("task", "whiten"))
def _from_array(
    x: Array, task: Task, share: float | None, whiten: bool, origin: Array | None = None
) -> PCA:
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return _conclude(_differentiable_axes(x, task), share, whiten, origin)


def _from_host(x: np.ndarray, task: Task, share: float | None, whiten: bool) -> PCA:
    origin, dtype = _host_origin(x, task)
    streams = task.solver == "tall" or (task.solver == "auto" and is_tall(x.shape, task.wanted))
    if streams and len(x) > 2 * xla.rows_per_product(x.shape[1]):
        axes = axes_of_host_table(x, origin, task, dtype)
        return _conclude(axes, share, whiten, _in_two_parts(origin, dtype))
    with np.errstate(invalid="ignore", over="ignore"):
        offsets = np.subtract(x, origin, out=xla.host_buffer(x.shape, dtype))
    return _from_array(offsets, task, share, whiten, _in_two_parts(origin, dtype))


def _from_chunks(chunks: Iterable, task: Task, share: float | None, whiten: bool) -> PCA:
    if task.solver not in ("auto", "tall"):
        raise ValueError(f'Chunks need the solver "tall", but it is "{task.solver}".')

    names = None

    def tables() -> Iterator[np.ndarray]:
        nonlocal names
        size = None
        for chunk in chunks:
            names = names or names_of(chunk, axis=1)
            if size and len(names_of(chunk, axis=1) or ()) == size:
                chunk = follow(chunk, names, "A chunk of x", "the first", axis=1)
            if (chunk := np.asarray(as_real_array(chunk, "A chunk of x"))).size:
                check_shape("A chunk of x", chunk.shape, ("rows", size or "columns"))
                size = chunk.shape[1]
                yield chunk

    blocks = host_blocks(tables())
    if (first := next(blocks, None)) is None:
        raise ValueError("x is empty: it gave no chunk with rows.")
    (origin, dtype), size = _host_origin(first, task), first.shape[1]
    every = task._replace(wanted=min(task.wanted or size, size))
    axes, rows = axes_of_stream(first, blocks, origin, every, dtype)
    result = _conclude(axes, share, whiten, _in_two_parts(origin, dtype))
    return with_names(_trimmed(result, _checked_count(task.wanted, rows, size)), names)


def _host_origin(x: np.ndarray, task: Task) -> tuple[np.ndarray, Any]:
    dtype = jax.dtypes.canonicalize_dtype(np.promote_types(x.dtype, np.float32))
    with np.errstate(invalid="ignore", over="ignore"):
        origin = rough_mean(x) if task.centre else np.zeros_like(x[0])
    return np.asarray(origin, np.promote_types(x.dtype, dtype)), dtype


def _in_two_parts(origin: np.ndarray, dtype: Any) -> Any:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.array([origin, origin - origin.astype(dtype)], dtype)


@partial(modes.jit, static_argnames="whiten")
def _conclude(axes: Axes, share: float | None, whiten: bool, origin: Array | None) -> PCA:
    first, second = axes.origin, axes.shift
    if origin is not None:
        first, second = origin[0], origin[1] + first + second
    mean, variances = first + second, axes.variances
    status = flag(Status.INVALID_SAMPLES, ~jnp.isfinite(axes.total + axes.scale + mean).all())
    kept = jnp.ones(len(variances), bool)
    if share is not None:
        left = jnp.cumsum(variances[::-1])[::-1] + axes.rest
        kept = (left > (1 - share) * (1 + 8 * epsilon(mean)) * axes.total).at[0].set(True)
    return PCA(
        components=spoil(jnp.where(kept[:, None], signed(axes.components), 0), status),
        explained_variance=spoil(jnp.where(kept, variances, 0), status),
        residual_variance=axes.rest + jnp.where(kept, 0, variances).sum(),
        mean=mean,
        scale=axes.scale,
        count=kept.sum(dtype=jnp.int32),
        status=status,
        whiten=whiten,
        _mean_rest=jax.lax.stop_gradient(
            xla.computed_once(first - xla.computed_once(mean)) + second
        ),
    )


@partial(modes.jit, static_argnames="count")
def _trimmed(result: PCA, count: int) -> PCA:
    kept = result.components[:count], result.explained_variance[:count]
    return eqx.tree_at(
        lambda x: (x.components, x.explained_variance, x.count),
        result,
        (*kept, jnp.minimum(result.count, count)),
    )


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _differentiable_axes(x: Array, task: Task) -> Axes:
    return axes_of(x, task)


@_differentiable_axes.defjvp
@unchecked
def _perturb(task: Task, primals: tuple, tangents: tuple) -> tuple[Axes, Axes]:
    """Only the axes that are kept turn, so it does not matter whether the others tie."""
    (x,), (change,) = primals, tangents
    solver = "tall" if len(x) >= x.shape[1] else "wide"
    every = _differentiable_axes(x, task._replace(solver=solver, complete=True))
    count, divisor = len(every.variances) if task.complete else task.wanted, len(x) - 1
    variances, components = every.variances[:count], every.components[:count]

    table = (x - every.origin - every.shift) / every.scale
    zero = jnp.zeros_like(every.shift)
    shift = change.mean(0) if task.centre else zero
    scale = (table * change).sum(0) / divisor if task.standardise else zero
    change = (change - shift - table * scale) / every.scale
    # The change in the covariance, times each component.
    pushes = product(product(components, table.T), change) / divisor
    pushes += product(product(components, change.T), table) / divisor
    along = product(pushes, every.components.T)
    gaps = variances[:, None] - every.variances
    tied = abs(gaps) <= 16 * epsilon(x) * variances[:, None]
    turns = product(jnp.where(tied, 0, along / jnp.where(tied, 1, gaps)), every.components)
    if solver == "wide":
        turns += (pushes - product(along, every.components)) * reciprocal(variances)[:, None]

    total, growth = 2 * (table * change).sum() / divisor, jnp.diagonal(along)
    rest = every.rest + every.variances[count:].sum()
    return (
        every._replace(variances=variances, components=components, rest=rest),
        Axes(zero, shift, scale, growth, turns, total, total - growth.sum()),
    )


@modes.jit
def _scores(found: PCA, offsets: Array) -> Array:
    scores = product((offsets - found._mean_rest) / found.scale, found.components.T)
    return scores * reciprocal(root(found.explained_variance)) if found.whiten else scores


@modes.jit
def _points(found: PCA, scores: Array) -> Array:
    scores = scores * root(found.explained_variance) if found.whiten else scores
    return found.mean + (product(scores, found.components) * found.scale + found._mean_rest)


@modes.jit
def _squared_error(found: PCA, offsets: Array) -> Array:
    table = (offsets - found._mean_rest) / found.scale
    nearest = product(product(table, found.components.T), found.components)
    return jnp.square(table - nearest).sum(-1)
