"""What all finite mixtures share: their weights and their posteriors."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxfilter.core.arrays import check_count, check_shape
from jaxfilter.core.labels import follow, labels_of
from jaxfilter.core.rounding import reciprocal
from jaxfilter.core.status import Status, reported
from jaxfilter.kernel import modes
from jaxfilter.learning.coordinates import marks_in, names_in
from jaxfilter.models.parameters import as_fixed_parameter, without_marks
from jaxfilter.static.latent import Latent
from jaxfilter.static.rows import map_rows, on_host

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
        return _sample(without_marks(self), key, check_count("count", count, 2 * self.columns + 1))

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
        found = _summarise(without_marks(self), self.read(x), summary)
        return reported(*found, wording=self.wording)


def read_mixing_weights(weights: Any, components: Any) -> Any:
    """In the order of any labels that the rows of `components` have."""
    weights = follow(weights, labels_of(components), "weights", "the components")
    weights = as_fixed_parameter(weights, "weights")
    check_shape("weights", without_marks(weights).shape, ("components",))
    values = on_host(without_marks(weights))
    if values is not None and not ((values >= 0).all() and np.isclose(values.sum(), 1, atol=1e-5)):
        raise ValueError(f"weights must sum to one and not be negative, but are {values}.")
    return weights


def posterior(weights: Array, densities: Float[Array, "components rows"]) -> tuple[Array, Array]:
    """The log-density of each row, and the responsibilities."""
    weights, limits = weights[:, None], jnp.finfo(densities.dtype)
    joint = jnp.where(weights == 0, -jnp.inf, jnp.log(lax.stop_gradient(weights)) + densities)
    top = lax.stop_gradient(jnp.maximum(joint.max(0), limits.min))
    # The weight stays a factor, since its logarithm has no slope at 0. There the ratio is that
    # slope, and is capped to leave room for sums and products of it.
    gaps, cap = densities - top, math.log(limits.max) / 2
    shares = weights * jnp.exp(jnp.where((weights != 0) | (gaps < cap), gaps, cap))
    total = shares.sum(0)
    return top + jnp.log(total), shares / total


def reweigh(weights: Array, counts: Array, held: Any) -> tuple[Array, Float[Array, ""]]:
    """The M-step of the weights, and its gain."""
    free, counts = jnp.where(held, 0, weights).sum(), jnp.where(held, 0, counts)
    new = jnp.where(held | (counts.sum() == 0), weights, counts * (free / counts.sum()))
    return new, (counts * jnp.square((new - weights) * reciprocal(new))).sum() / 2


@modes.filter_jit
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


@modes.jit
def _bic(mixture: Mixture, densities: Array) -> Array:
    marks = marks_in(mixture) or marks_in(mixture.all_marked())
    return sum(len(x.strides()) for x in marks) * math.log(len(densities)) - 2 * densities.sum()


@modes.filter_jit
def _sample(mixture: Mixture, key: PRNGKeyArray, count: int) -> Draws:
    label_key, value_key = jax.random.split(key)
    labels = jax.random.choice(label_key, len(mixture.weights), (count,), p=mixture.weights)
    return Draws(mixture._draw(value_key, labels), labels)
