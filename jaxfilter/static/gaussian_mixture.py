"""Mixtures of Gaussians."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxfilter.core.arrays import check_count, check_shape, product
from jaxfilter.core.labels import axes_of, follow, follow_square, labels_of, names_of
from jaxfilter.core.rounding import COARSEST_SPACING, epsilon, reciprocal
from jaxfilter.core.status import Status, flag
from jaxfilter.factors.covariance import SLACK
from jaxfilter.kernel import modes
from jaxfilter.learning.marks import Free, Mark, Positive, Simplex
from jaxfilter.learning.matrix_marks import Covariance
from jaxfilter.learning.results import Fit
from jaxfilter.models.parameters import as_fixed_parameter, without_marks
from jaxfilter.models.priors import Gaussian
from jaxfilter.static.latent import Improvement, held_rows, learn, updated
from jaxfilter.static.mixture import (
    MIXTURE_WORDING,
    Mixture,
    posterior,
    read_mixing_weights,
    reweigh,
)
from jaxfilter.static.rows import in_blocks, on_host, sum_blocks, table_shape
from jaxfilter.static.seeding import better_if_whitened, seeds

FLOOR = 1e-16
# The axes of `covs`, in components (k) and columns (d).
_AXES = {"full": "kdd", "tied": "dd", "diagonal": "kd", "spherical": "k"}


class _Data(NamedTuple):
    x: Float[Array, "blocks d rows"]
    weights: Float[Array, "blocks rows"]
    floor: Float[Array, " d"]
    varies: Bool[Array, " d"]


class GaussianMixture(Mixture):
    """A mixture of Gaussians. Mark `weights` `Simplex`, `means` `Free` and `covs` `Covariance`
    or `Positive` to learn only those.

    Args:
        weights: [components], which sum to one.
        means: [components, d], or [components] for one column.
        covs: [components, d, d] if "full", [d, d] if "tied", [components, d] if "diagonal"
            and [components] if "spherical".
        covariance: One of those four, if the shape leaves it open.
        floor: The least variance that a fit gives a component, as a share of the data's.

    Examples:
        >>> import jaxfilter as jf
        >>> mixture = jf.GaussianMixture([0.5, 0.5], [0, 10], [1, 1])
        >>> print(mixture.labels([1, 9, 4]))
        [0 1 0]
    """

    means: Any
    covs: Any
    covariance: str = eqx.field(static=True)
    floor: float = eqx.field(static=True)
    learned_as: ClassVar = {"weights": (Simplex,), "means": (Free,), "covs": (Covariance, Positive)}
    wording: ClassVar = MIXTURE_WORDING | {
        Status.LOW_PRECISION: (
            "x is too large beside a component's spread for the floating-point type, so rounding "
            "shows in the results. Subtract an offset from x, or use float64."
        )
    }

    def __init__(
        self,
        weights: Any,
        means: Any,
        covs: Any,
        covariance: str | None = None,
        floor: float = FLOOR,
    ) -> None:
        self.weights, self.names = read_mixing_weights(weights, means), names_of(means, axis=1)
        covs = _like_means(covs, means)
        self.means, self.covs = as_fixed_parameter(means, "means"), as_fixed_parameter(covs, "covs")
        weights, means, covs = without_marks((self.weights, self.means, self.covs))
        check_shape("means", means.shape, (len(weights), "d"), (len(weights),))
        self.covariance = _kind_of(covs.shape, len(weights), self.columns, covariance)
        self.floor = float(floor)
        if not 0 <= floor < 1:
            raise ValueError(f"floor must be a share of the data's variance, but is {floor}.")
        if (values := on_host(means)) is not None and not np.isfinite(values).all():
            raise ValueError("means holds NaN or an infinite value.")
        if (values := on_host(covs)) is not None and not _is_definite(values, self._has_matrices):
            raise ValueError("covs must be finite, symmetric and positive definite.")

    @property
    def columns(self) -> int:
        return math.prod(without_marks(self.means).shape[1:])

    @property
    def components(self) -> list[Gaussian]:
        plain = without_marks(self)
        covs = [plain.covs] * len(plain.weights) if self.covariance == "tied" else plain.covs
        return [Gaussian(*x, names=self.names) for x in zip(plain._centres, covs, strict=True)]

    @property
    def _has_matrices(self) -> bool:
        return self.covariance in ("full", "tied")

    @property
    def _centres(self) -> Float[Array, "k d"]:
        return self.means.reshape(len(self.weights), -1)

    def _roots(self) -> tuple[Array, Array, Float[Array, "#k d"]]:
        """The covariances' roots and their inverses, as [#k, d, d] or [k, d, 1], and diagonals."""
        if not self._has_matrices:
            std = jnp.sqrt(self.covs.reshape(len(self.weights), -1)) + jnp.zeros_like(self._centres)
            return std[..., None], 1 / std[..., None], std
        roots = jnp.linalg.cholesky(self.covs.reshape(-1, self.columns, self.columns))
        eye = jnp.broadcast_to(jnp.eye(self.columns, dtype=roots.dtype), roots.shape)
        return roots, solve_triangular(roots, eye, lower=True), jnp.diagonal(roots, 0, 1, 2)

    def _apply(self, maps: Array, vectors: Float[Array, "k d rows"]) -> Float[Array, "k d rows"]:
        return product(maps, vectors) if self._has_matrices else maps * vectors

    def _whiten(self, roots: tuple, x: Float[Array, "d rows"]) -> tuple[Array, Array]:
        """The rows in each component's own units, in which nothing cancels, and their densities."""
        scores = self._apply(roots[1], x - self._centres[..., None])
        volumes = jnp.log(math.sqrt(2 * math.pi) * roots[2]).sum(1, keepdims=True)
        return scores, -(scores * scores).sum(1) / 2 - volumes

    def _log_densities(self, x: Array) -> tuple[Callable[[Array], Array], Array]:
        roots = self._roots()
        return lambda block: self._whiten(roots, block)[1], x

    def _draw(self, key: PRNGKeyArray, labels: Int[Array, " count"]) -> Array:
        roots = self._roots()[0]

        def one(pair: tuple[Array, Array]) -> Array:
            label, normals = pair
            return self._centres[label] + self._apply(roots[label % len(roots)], normals)[:, 0]

        normals = jax.random.normal(key, (len(labels), self.columns, 1), roots.dtype)
        return jax.lax.map(one, (labels, normals), batch_size=4096).reshape(
            -1, *self.means.shape[1:]
        )

    def _faults(self, x: Array) -> Int[Array, ""]:
        return flag(Status.INVALID_SAMPLES, ~jnp.isfinite(x * x).all())

    def all_marked(self) -> Self:
        covs = (Covariance if self._has_matrices else Positive)(self.covs)
        return updated(self, weights=Simplex(self.weights), means=Free(self.means), covs=covs)

    def check_fit(self, rows: int) -> None:
        super().check_fit(rows)
        marks_matrices = getattr(self.covs, "is_matrix", False)
        if isinstance(self.covs, Mark) and marks_matrices != self._has_matrices:
            kind = "Covariance" if self._has_matrices else "Positive"
            raise ValueError(f"Mark the covs of a {self.covariance} mixture {kind}.")
        for name, size in ("means", self.columns), ("covs", self.columns**2):
            if self._has_matrices and isinstance(mark := getattr(self, name), Mark):
                held = mark.held.reshape(-1, size)
                if (held != held[:, :1]).any():
                    raise ValueError(f"fit_em can hold only whole components of {name} fixed.")

    def prepare(self, x: Array, weights: Array) -> tuple[_Data, Int[Array, ""]]:
        width = len(self.weights) * self.columns
        blocks = in_blocks(x, width), in_blocks(weights, width, "constant")
        return _Data(*blocks, *self._least_variances(x, weights)), self._faults(x)

    def _least_variances(self, x: Array, weights: Array) -> tuple[Array, Array]:
        shares, origin = weights / weights.sum(), x[jnp.argmax(weights)]
        variances = product(shares, jnp.square(x - origin - product(shares, x - origin)))
        # A constant column has only its own size to go by, and a column of zeros nothing.
        scale = jnp.where(variances > 0, variances, jnp.where(origin != 0, origin * origin, 1))
        return self.floor * scale + jnp.finfo(x.dtype).tiny / epsilon(x), variances > 0

    def _floors(self, data: _Data) -> Float[Array, "k d"]:
        """No component is narrower than the rounding of its own mean, either."""
        return data.floor + jnp.square(4 * epsilon(data.floor) * self._centres)

    def guess(self, x: Array, weights: Array, key: PRNGKeyArray) -> tuple[Self, Int[Array, ""]]:
        count = len(self.weights)
        chosen, spread, status = seeds(x, weights, count, key)
        means, cov = x[chosen], jnp.maximum(spread, self._least_variances(x, weights)[0])
        if self._has_matrices:
            means, cov = better_if_whitened(x, weights, means, cov, key)
        covs = jnp.broadcast_to(
            cov.mean() if self.covariance == "spherical" else cov, self.covs.shape
        )
        means, even = means.reshape(self.means.shape), jnp.full_like(self.weights, 1 / count)
        return updated(self, weights=even, means=means, covs=covs), status

    def improve(self, data: _Data, held: Self) -> Improvement:
        roots = self._roots()
        height, counts, first, second = sum_blocks(partial(self._sums, roots), *data[:2])
        weights, gain = reweigh(self.weights, counts, held.weights)
        # In each component's own units, its mean was 0 and its covariance the identity.
        average = reciprocal(counts)[:, None, None]
        costate, second = first * average, second * average
        moves = np.broadcast_to(~np.asarray(held.means), self.means.shape).reshape(costate.shape)
        shift = jnp.where(moves, costate, 0)
        second -= shift * (shift.mT if self._has_matrices else shift)
        means = self.means + self._apply(roots[0], shift).reshape(self.means.shape)

        resize = self._resize_matrices if self._has_matrices else self._resize_diagonals
        covs, change, floored = resize(roots, second, counts, self._floors(data), held.covs)
        squares = jnp.square(shift).sum((1, 2)) + jnp.square(change).sum((1, 2)) / 2
        model = updated(self, weights=weights, means=means, covs=covs.reshape(self.covs.shape))
        return Improvement(height, model, gain + (counts * squares).sum() / 2, floored)

    def _sums(self, roots: tuple, x: Float[Array, "d rows"], weights: Array) -> tuple[Array, ...]:
        scores, densities = self._whiten(roots, x)
        density, shares = posterior(self.weights, densities)
        shares *= weights
        weighted = scores * shares[:, None]
        second = (
            product(weighted, scores.mT)
            if self._has_matrices
            else (weighted * scores).sum(2, keepdims=True)
        )
        return (density * weights).sum(), shares.sum(1), weighted.sum(2, keepdims=True), second

    def _resize_matrices(
        self, roots: tuple, second: Array, counts: Array, floor: Array, held: Any
    ) -> tuple[Array, Array, Bool[Array, ""]]:
        """The new covariances, their relative change, and whether any is at its floor."""
        (lower, inverse, _), eye = roots, jnp.eye(self.columns, dtype=second.dtype)
        if self.covariance == "tied":
            second = (second * (counts / counts.sum())[:, None, None]).sum(0, keepdims=True)
            floor = floor.max(0)
        kept = held_rows(held, len(second)) | (counts == 0) & (self.covariance == "full")
        covs = product(product(lower, second), lower.mT)
        # A matrix cannot hold a variance much below the rounding of its diagonal.
        variances = jnp.diagonal(covs, 0, 1, 2)
        least = jnp.sqrt(floor + 4 * self.columns * epsilon(covs) * abs(variances))[..., None]
        values, vectors = jnp.linalg.eigh(covs / least / least.mT)
        lift = least * vectors * jnp.sqrt(jnp.maximum(1 - values, 0))[:, None]
        covs, relative = (covs + covs.mT) / 2 + product(lift, lift.mT), product(inverse, lift)
        kept = kept[: len(second), None, None]
        change = jnp.where(kept, 0, second + product(relative, relative.mT) - eye)
        return jnp.where(kept, self.covs, covs), change, (~kept[..., 0] & (values < 1)).any()

    def _resize_diagonals(
        self, roots: tuple, second: Array, counts: Array, floor: Array, held: Any
    ) -> tuple[Array, Array, Bool[Array, ""]]:
        old = self.covs.reshape(len(counts), -1)
        ratios = second[..., 0]
        if self.covariance == "spherical":
            ratios, floor = ratios.mean(1, keepdims=True), floor.mean(1, keepdims=True)
        kept = np.broadcast_to(held, self.covs.shape).reshape(old.shape) | (counts == 0)[:, None]
        new = jnp.where(kept, old, jnp.maximum(old * ratios, floor))
        change = jnp.broadcast_to((new / old - 1)[..., None], second.shape)
        return new, change, (~kept & (old * ratios < floor)).any()

    def troubles(self, data: _Data) -> Int[Array, ""]:
        variances = jnp.square(self._roots()[2])
        spacing = epsilon(variances) * self._centres
        coarse = jnp.square(spacing / COARSEST_SPACING) > variances
        return flag(
            Status.LOW_PRECISION,
            (coarse & data.varies & (variances > 2 * self._floors(data))).any(),
        )


def fit_gaussian_mixture(
    x: Any,
    components: int,
    *,
    key: PRNGKeyArray | None = None,
    covariance: str = "full",
    weights: Any = None,
    starts: int = 4,
    floor: float = FLOOR,
    max_steps: int = 1000,
    tol: float = 1e-6,
    progress: bool = True,
) -> Fit:
    """Fit a `GaussianMixture` by EM, from the best of several k-means++ starts.

    `x` is [rows, d] or [rows], and `weights` say how often each row counts. The other
    arguments are those of `GaussianMixture` and `fit_em`.

    Examples:
        >>> import jaxfilter as jf
        >>> fit = jf.fit_gaussian_mixture([0, 1, 2, 10, 12], 2)
        >>> print(*map("{:.1f}".format, sorted(fit.model.means[:, 0])))
        1.0 11.0
    """
    (rows, size), count = table_shape(x), check_count("components", components)
    if count > rows:
        raise ValueError(f"components is {count}, but x has only {rows} rows.")
    blank = _blank(count, size, covariance, float(floor))
    return learn(
        blank, [], check_count("starts", starts), x, weights, key, max_steps, tol, progress
    )


@modes.filter_jit
def _blank(count: int, size: int, kind: str, floor: float) -> GaussianMixture:
    """Only its shapes matter."""
    covs = jnp.zeros(_shapes(count, size).get(kind, ()))
    return GaussianMixture(jnp.zeros(count), jnp.zeros((count, size)), covs, kind, floor)


def _like_means(covs: Any, means: Any) -> Any:
    """With labelled components and columns in the order that `means` has."""
    columns = names_of(means, axis=1)
    if isinstance(covs, list | tuple):
        return [follow_square(cov, columns, "covs", "means") for cov in covs]
    if len(axes := axes_of(covs)) == 2 and set(axes[0]) == set(axes[1]):
        return follow_square(covs, columns, "covs", "means")
    return follow(follow(covs, labels_of(means), "covs", "means"), columns, "covs", "means", 1)


def _shapes(count: int, size: int) -> dict[str, tuple[int, ...]]:
    return {kind: tuple(count if x == "k" else size for x in axes) for kind, axes in _AXES.items()}


def _kind_of(shape: tuple[int, ...], count: int, size: int, kind: str | None) -> str:
    shapes = _shapes(count, size)
    if kind is not None:
        if kind not in shapes:
            raise ValueError(f"covariance must be one of {[*shapes]}, but is {kind!r}.")
        check_shape("covs", shape, shapes[kind], reason=f" in a {kind} mixture")
        return kind
    check_shape("covs", shape, *dict.fromkeys(shapes.values()))
    if len(kinds := [kind for kind in shapes if shapes[kind] == shape]) > 1 and size > 1:
        raise ValueError(
            f'covs has shape {shape}, so say which it is: covariance="tied" or "diagonal".'
        )
    return kinds[-1]


def _is_definite(covs: np.ndarray, matrices: bool) -> bool:
    variances = np.diagonal(covs, 0, -2, -1) if matrices else covs
    if not (np.isfinite(covs).all() and (variances > 0).all()):
        return False
    if not matrices:
        return True
    scaled = covs / np.sqrt(variances[..., None] * variances[..., None, :])
    return np.allclose(scaled, scaled.mT, atol=SLACK) and bool(np.linalg.eigvalsh(scaled).min() > 0)
