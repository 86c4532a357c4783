"""What all finite mixtures share: their weights, their posteriors and their random starts."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxfilter.core.arrays import check_count, check_shape
from jaxfilter.core.rounding import reciprocal, root
from jaxfilter.core.status import Status, flag, reported
from jaxfilter.learning.coordinates import marks_in, names_in
from jaxfilter.models.parameters import as_fixed_parameter, without_marks
from jaxfilter.static.latent import Latent
from jaxfilter.static.rows import map_rows, on_host, read_rows

MIXTURE_WORDING = {
    Status.UNIDENTIFIABLE: "x has fewer distinct rows than the mixture has components.",
    Status.DIVERGED: "No component of the starting mixture could have given one of the rows.",
}


class Draws(NamedTuple):
    x: Float[Array, "count ..."]
    labels: Int[Array, " count"]


class Mixture(Latent):
    """Each row comes from one of several components, picked with probabilities `weights`."""

    weights: Any
    # For each field, the marks that have an M-step.
    learned_as: ClassVar[dict[str, tuple[type, ...]]]

    def log_density(self, x: Any) -> Float[Array, " rows"]:
        return self._evaluate(x, _log_density)

    def responsibilities(self, x: Any) -> Float[Array, "rows components"]:
        """The probability of each component, given the row."""
        return self._evaluate(x, _responsibilities)

    def labels(self, x: Any) -> Int[Array, " rows"]:
        """The most probable component."""
        return self._evaluate(x, _labels)

    def bic(self, x: Any) -> Float[Array, ""]:
        """Lower is better. It counts the marked numbers, or all of them if none are marked."""
        return _bic(self, self.log_density(x))

    def sample(self, key: PRNGKeyArray, count: int) -> Draws:
        return _sample(without_marks(self), key, check_count("count", count))

    @abc.abstractmethod
    def _log_densities(self, x: Array) -> tuple[Callable[[Array], Array], Array]:
        """A function from [..., rows] to [components, rows], and the rows in the form it takes."""

    @abc.abstractmethod
    def _draw(self, key: PRNGKeyArray, labels: Int[Array, " count"]) -> Array: ...

    @abc.abstractmethod
    def _faults(self, x: Array) -> Int[Array, ""]: ...

    def check_fit(self, rows: int) -> None:
        if (count := len(without_marks(self.weights))) > rows:
            raise ValueError(f"The mixture has {count} components, but x has only {rows} rows.")
        for name, mark in zip(names_in(self), marks_in(self), strict=True):
            if not isinstance(mark, kinds := self.learned_as[name]):
                raise ValueError(
                    f"fit_em has no M-step for {name} marked {type(mark).__name__}. Mark it "
                    f"{' or '.join(kind.__name__ for kind in kinds)}."
                )

    def _evaluate(self, x: Any, summary: Callable) -> Array:
        found = _summarise(without_marks(self), read_rows(x, self.columns), summary)
        return reported(*found, wording=self.wording)


def read_mixing_weights(weights: Any) -> Any:
    weights = as_fixed_parameter(weights, "weights")
    check_shape("weights", without_marks(weights).shape, ("components",))
    values = on_host(without_marks(weights))
    if values is not None and not ((values >= 0).all() and np.isclose(values.sum(), 1, atol=1e-5)):
        raise ValueError(f"weights must sum to one and not be negative, but are {values}.")
    return weights


def posterior(weights: Array, densities: Float[Array, "components rows"]) -> tuple[Array, Array]:
    """The log-density of each row, and the responsibilities."""
    present = (weights != 0)[:, None]
    joint = jnp.where(
        present, jnp.log(jnp.where(present, weights[:, None], 1)) + densities, -jnp.inf
    )
    top = lax.stop_gradient(jnp.maximum(joint.max(0), jnp.finfo(joint.dtype).min))
    shares = jnp.exp(joint - top)
    total = shares.sum(0)
    return top + jnp.log(total), shares / total


def reweigh(weights: Array, counts: Array, held: Any) -> tuple[Array, Float[Array, ""]]:
    """The M-step of the weights, and its gain."""
    free, counts = jnp.where(held, 0, weights).sum(), jnp.where(held, 0, counts)
    new = jnp.where(held | (counts.sum() == 0), weights, counts * (free / counts.sum()))
    return new, (counts * jnp.square((new - weights) * reciprocal(new))).sum() / 2


def seeds(
    x: Float[Array, "rows d"], weights: Array, count: int, key: PRNGKeyArray
) -> tuple[Int[Array, " count"], Float[Array, " d"], Int[Array, ""]]:
    """Greedy k-means++ (Arthur and Vassilvitskii, 2007), with each column in its own units.

    Returns the rows that it picked, a variance around them, and whether it ran out of rows.
    """
    weights = weights / weights.sum()
    offsets = (x - x[jnp.argmax(weights)]).T
    offsets -= (offsets * weights).sum(1, keepdims=True)
    variances = (offsets * offsets * weights).sum(1)
    points = offsets * reciprocal(root(variances))[:, None]

    def pick(nearest: Array, draws: Array) -> tuple[Array, Any]:
        odds = jnp.cumsum(weights * jnp.where(jnp.isinf(nearest), 1, nearest))
        candidates = jnp.searchsorted(odds, (1 - draws) * odds[-1], method="compare_all")
        distances = jnp.square(points[:, None] - points[:, candidates, None]).sum(0)
        distances = jnp.minimum(distances, nearest)
        # The first seed is left to chance, or every start would begin at the centre.
        best = jnp.where(jnp.isinf(nearest[0]), 0, jnp.argmin((distances * weights).sum(1)))
        return distances[best], (candidates[best], odds[-1] == 0)

    draws = jax.random.uniform(key, (count, 2 + int(math.log(count))), x.dtype)
    nearest, (chosen, repeated) = lax.scan(pick, jnp.full_like(weights, jnp.inf), draws)
    spread = variances * (nearest * weights).sum() / len(points)
    return chosen, spread, flag(Status.UNIDENTIFIABLE, repeated.any())


@eqx.filter_jit
def _summarise(mixture: Mixture, x: Array, summary: Callable) -> tuple[Array, Array]:
    densities, rows = mixture._log_densities(x)
    width = len(mixture.weights) * x.shape[1]
    found = map_rows(lambda x: summary(*posterior(mixture.weights, densities(x))), rows, width)
    return found, mixture._faults(x)


def _log_density(density: Array, shares: Array) -> Array:
    return density


def _responsibilities(density: Array, shares: Array) -> Array:
    return shares


def _labels(density: Array, shares: Array) -> Array:
    return jnp.argmax(shares, 0)


@jax.jit
def _bic(mixture: Mixture, densities: Array) -> Array:
    marks = marks_in(mixture) or marks_in(mixture.all_marked())
    return sum(len(x.strides()) for x in marks) * math.log(len(densities)) - 2 * densities.sum()


@eqx.filter_jit
def _sample(mixture: Mixture, key: PRNGKeyArray, count: int) -> Draws:
    label_key, value_key = jax.random.split(key)
    labels = jax.random.choice(label_key, len(mixture.weights), (count,), p=mixture.weights)
    return Draws(mixture._draw(value_key, labels), labels)
