"""Probabilistic PCA (Tipping and Bishop, 1999), which allows missing values."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxfilter.core.arrays import as_float_array, check_count, check_shape, product
from jaxfilter.core.labels import follow, names_of
from jaxfilter.core.rounding import epsilon, reciprocal, root
from jaxfilter.core.status import Status, first_of, flag, reported
from jaxfilter.kernel import modes
from jaxfilter.kernel.modes import unchecked
from jaxfilter.learning.marks import Free, Positive
from jaxfilter.learning.results import Fit
from jaxfilter.static.latent import Improvement, Latent, learn, updated
from jaxfilter.static.principal_axes import Task, axes_of, signed
from jaxfilter.static.rows import in_blocks, in_order_of, map_rows, on_host, sum_blocks, table_shape


class _Data(NamedTuple):
    x: Float[Array, "blocks d rows"]
    weights: Float[Array, "blocks rows"]
    floor: Float[Array, ""]


class _Posterior(NamedTuple):
    """Of each row's scores. `seen` is 1 or 0, and `errors` are 0 where it is 0."""

    mean: Float[Array, "k rows"]
    cov: Float[Array, "rows k k"]
    seen: Float[Array, "d rows"]
    errors: Float[Array, "d rows"]
    log_density: Float[Array, " rows"]


class ProbabilisticPCA(Latent):
    """x = mean + z·loadings + noise, for k standard normal scores z. NaN is a missing value.

    Args:
        mean: [d].
        loadings: [k, d]. Those of a fit are orthogonal, longest first, and signed as in `PCA`.
        noise: The variance that is added to every column.
    """

    mean: Any
    loadings: Any
    noise: Any
    wording: ClassVar = {
        Status.INVALID_SAMPLES: "x holds an infinite value, or one whose square overflows.",
        Status.UNIDENTIFIABLE: "A column of x has no value at all. Leave it out.",
    }

    def __init__(self, mean: Any, loadings: Any, noise: Any) -> None:
        self.names = names_of(mean) or names_of(loadings, axis=1)
        loadings = follow(loadings, self.names, "loadings", "mean", axis=1)
        self.mean, self.noise = as_float_array(mean, "mean"), as_float_array(noise, "noise")
        self.loadings = as_float_array(loadings, "loadings")
        check_shape("mean", self.mean.shape, ("d",))
        check_shape("loadings", self.loadings.shape, ("k", len(self.mean)))
        check_shape("noise", self.noise.shape, ())
        if (value := on_host(self.noise)) is not None and not value > 0:
            raise ValueError(f"noise must be a variance above zero, but is {value}.")

    @property
    @unchecked
    def components(self) -> Float[Array, "k d"]:
        """The loadings, with length 1."""
        return self.loadings * reciprocal(root(jnp.square(self.loadings).sum(-1, keepdims=True)))

    @property
    @unchecked
    def explained_variance(self) -> Float[Array, " k"]:
        """Along each component, with the noise. As a maximum of likelihood, its divisor is N."""
        return jnp.square(self.loadings).sum(-1) + self.noise[..., None]

    def transform(self, x: Any) -> Float[Array, "rows k"]:
        """The mean of each row's scores, given its values."""
        return self._evaluate(x, "mean")

    @unchecked
    def inverse_transform(self, scores: Any) -> Float[Array, "... d"]:
        scores = as_float_array(scores, "scores")
        check_shape("scores", scores.shape, (*scores.shape[:-1], len(self.loadings)))
        return self.mean + product(scores, self.loadings)

    @unchecked
    def impute(self, x: Any) -> Float[Array, "rows d"]:
        """`x`, with each missing value's mean given the rest of its row."""
        rows = self.read(x)
        filled = jnp.where(jnp.isnan(rows), self.inverse_transform(self.transform(rows)), rows)
        return in_order_of(x, filled, self.names)

    def log_density(self, x: Any) -> Float[Array, " rows"]:
        return self._evaluate(x, "log_density")

    def _evaluate(self, x: Any, field: str) -> Array:
        return reported(*_of_rows(self, self.read(x), field), wording=self.wording)

    @property
    def columns(self) -> int:
        return jax.tree.leaves(self.mean)[0].shape[-1]

    @property
    def _width(self) -> int:
        return self.columns + len(self.loadings) ** 2

    def _posterior(self, x: Float[Array, "d rows"]) -> _Posterior:
        (count, size), gains = self.loadings.shape, self.loadings / self.noise
        seen, offsets = (
            (~jnp.isnan(x)).astype(x.dtype),
            jnp.where(jnp.isnan(x), 0, x - self.mean[:, None]),
        )
        eye, pairs = (
            jnp.eye(count, dtype=x.dtype),
            (gains[:, None] * self.loadings).reshape(-1, size),
        )
        lower = jnp.linalg.cholesky(eye + product(seen.T, pairs.T).reshape(-1, count, count))
        inverse = solve_triangular(lower, jnp.broadcast_to(eye, lower.shape), lower=True)
        cov = (inverse[..., None] * inverse[:, :, None]).sum(1)
        mean = (cov * product(gains, offsets).T[:, None]).sum(2).T
        errors = seen * (offsets - product(self.loadings.T, mean))
        terms = seen * jnp.log(2 * math.pi * self.noise) + errors * (errors / self.noise)
        volume = jnp.log(jnp.diagonal(lower, 0, 1, 2)).sum(1)
        return _Posterior(
            mean, cov, seen, errors, -(terms.sum(0) + (mean * mean).sum(0)) / 2 - volume
        )

    def all_marked(self) -> Self:
        return updated(
            self, mean=Free(self.mean), loadings=Free(self.loadings), noise=Positive(self.noise)
        )

    def spare_parameters(self) -> int:
        return math.comb(len(self.loadings), 2)  # the scores can be rotated

    def check_fit(self, rows: int) -> None:
        count = len(jax.tree.leaves(self.loadings)[0])
        if count > (most := min(rows - 2, self.columns - 1)):
            raise ValueError(
                f"components is {count}, but x has {rows} rows and {self.columns} columns, which "
                f"allow at most {max(most, 0)} beside the noise."
            )

    def prepare(self, x: Array, weights: Array) -> tuple[_Data, Int[Array, ""]]:
        blocks = in_blocks(x, self._width), in_blocks(weights, self._width, "constant")
        absent = (jnp.isnan(x) | (weights == 0)[:, None]).all(0).any()
        return _Data(*blocks, self._floor(x)), first_of(
            _faults(x), flag(Status.UNIDENTIFIABLE, absent)
        )

    def _floor(self, x: Array) -> Float[Array, ""]:
        """With gaps, any less noise would round away the prior of a row that has few values."""
        largest, share = jnp.nanvar(x, 0).max(), 8 * len(self.loadings) * epsilon(x)
        return jnp.where(jnp.isnan(x).any(), share, share**2) * jnp.where(largest > 0, largest, 1)

    def guess(self, x: Array, weights: Array, key: PRNGKeyArray) -> tuple[Self, Int[Array, ""]]:
        """The PCA with each gap at its column's mean, which is the maximum if there is none."""
        count, shrink = len(self.loadings), 1 - 1 / len(x)
        axes = axes_of(
            jnp.where(jnp.isnan(x), jnp.nanmean(x, 0), x), Task(count, True, False, "auto")
        )
        noise = jnp.maximum(shrink * axes.rest / (self.columns - count), self._floor(x))
        lengths = jnp.sqrt(jnp.maximum(shrink * axes.variances - noise, noise / 1000))
        loadings = signed(axes.components) * lengths[:, None]
        return updated(
            self, mean=axes.origin + axes.shift, loadings=loadings, noise=noise
        ), jnp.int32(0)

    def improve(self, data: _Data, held: Self) -> Improvement:
        """Regress each column's errors on the scores, and then standardise the scores again.

        That second part (Liu, Rubin and Wu, 1998) keeps EM from crawling when noise is small.
        """
        height, squares, pulls, products, spreads = sum_blocks(self._sums, *data[:2])
        hidden = product(spreads[1:], self.loadings.T[..., None])[..., 0]
        products = products.at[:, 1:, 1:].add(spreads)
        pulls = pulls.at[:, 1:].add(-hidden)
        moves = jnp.linalg.solve(products[1:], pulls[..., None])[..., 0]
        explained, values = (moves * pulls).sum(), products[1:, 0, 0].sum()
        least = (squares + (hidden * self.loadings.T).sum() - explained) / values
        noise, loadings = jnp.maximum(least, data.floor), self.loadings + moves[:, 1:].T

        rows, moments = products[0, 0, 0], products[0] / products[0, 0, 0]
        centre = moments[0, 1:]
        stretch = jnp.linalg.cholesky(moments[1:, 1:] - centre[:, None] * centre)
        mean = self.mean + moves[:, 0] + product(centre, loadings)
        _, lengths, components = jnp.linalg.svd(product(stretch.T, loadings), full_matrices=False)
        drift = jnp.square(moments - jnp.eye(len(moments))).sum()
        gain = explained / noise / 2 + (values * (noise / self.noise - 1) ** 2 + rows * drift) / 4
        model = updated(
            self, mean=mean, loadings=signed(components) * lengths[:, None], noise=noise
        )
        return Improvement(height, model, gain.astype(height.dtype), least < data.floor)

    def _sums(self, x: Float[Array, "d rows"], weights: Array) -> tuple[Array, ...]:
        """The last two are summed over all rows, and then over those that have each column."""
        mean, cov, seen, errors, density = self._posterior(x)
        counted = jnp.vstack([weights, seen * weights])
        scores = jnp.pad(mean.T, [(0, 0), (1, 0)], constant_values=1)
        products, spreads = (
            product(counted, x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])
            for x in (scores[:, None] * scores[..., None], cov)
        )
        weighted = errors * weights
        return (
            (density * weights).sum(),
            (weighted * errors).sum(),
            product(weighted, scores),
            products,
            spreads,
        )


def probabilistic_pca(
    x: Any,
    components: int,
    *,
    weights: Any = None,
    max_steps: int = 1000,
    tol: float = 1e-6,
    progress: bool = True,
) -> Fit:
    """Fit a `ProbabilisticPCA` to [rows, d] by EM. The other arguments are `fit_em`'s.

    Examples:
        >>> import jaxfilter as jf
        >>> x = [[0, 0.1], [1, 1.9], [2, 4.1], [3, 5.9], [4, float("nan")]]
        >>> print(f"{jf.probabilistic_pca(x, 1).model.impute(x)[4, 1]:.0f}")
        8
    """
    size = table_shape(x)[1]
    blank = _blank(check_count("components", components, size), size)
    return learn(blank, [], 1, x, weights, None, max_steps, tol, progress)


@modes.filter_jit
def _blank(count: int, size: int) -> ProbabilisticPCA:
    return ProbabilisticPCA(jnp.zeros(size), jnp.zeros((count, size)), 1)


@modes.filter_jit
def _of_rows(model: ProbabilisticPCA, x: Array, field: str) -> tuple[Array, Array]:
    return map_rows(lambda x: getattr(model._posterior(x), field), x, model._width), _faults(x)


def _faults(x: Array) -> Int[Array, ""]:
    return flag(Status.INVALID_SAMPLES, jnp.isinf(x * x).any())
