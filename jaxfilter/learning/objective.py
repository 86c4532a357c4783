"""What a fit minimises: the negative log-likelihood, less any log prior, in nats."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxfilter.core.arrays import check_shape, in_full_precision
from jaxfilter.core.rounding import COARSEST_SPACING, epsilon
from jaxfilter.core.status import Status, first_of, flag, spoil
from jaxfilter.inference.data import Data
from jaxfilter.inference.outcome import load, solve
from jaxfilter.kalman.methods import Rule
from jaxfilter.kernel import modes
from jaxfilter.learning.coordinates import Coordinates, Position, marks_in, replace_marks
from jaxfilter.models.state_space import StateSpaceModel

Tree = TypeVar("Tree")


class Point(NamedTuple):
    """The loss at a position.

    Attributes:
        rounding: How far `loss` may be off.
        slopes: The gradient in the marks' values, rather than in the coordinates.
    """

    position: Position
    loss: Float[Array, ""]
    gradient: Position
    rounding: Float[Array, ""]
    slopes: list[Array]
    log_likelihood: Float[Array, ""]
    status: Int[Array, "*batch"]

    @property
    def is_finite(self) -> Bool[Array, ""]:
        return jnp.isfinite(self.loss) & jnp.isfinite(self.gradient).all()

    @property
    def is_coarse(self) -> Bool[Array, ""]:
        return (self.status & Status.LOW_PRECISION.value).any()

    def gain(self, there: "Point") -> Float[Array, ""]:
        """How much lower the loss is there. The gradients supply the digits that it lacks."""
        move = there.position - self.position
        by_gradients = -((self.gradient + there.gradient) * move).sum() / 2
        # Where the data are too coarse for the noise, the gradients have no digits to supply.
        slack = jnp.where(there.is_coarse, 0, jnp.minimum(self.rounding, there.rounding))
        drop = self.loss - there.loss
        gain = jnp.clip(by_gradients, drop - slack, drop + slack)
        return jnp.where(there.is_finite & ~jnp.isnan(gain), gain, -jnp.inf)


class Objective(eqx.Module):
    """`weight` scales the log-likelihood of a minibatch up to that of all the data."""

    marked: PyTree
    data: Data
    rule: Rule
    build: Callable[[PyTree], StateSpaceModel] | None
    log_prior: Callable[[PyTree], Array] | None
    weight: float = eqx.field(static=True, default=1)
    has_lanes: ClassVar[bool] = True

    @property
    def coordinates(self) -> Coordinates:
        return Coordinates(marks_in(self.marked))

    @property
    def is_linear(self) -> bool:
        return self.model([mark.value for mark in self.coordinates.marks]).is_linear

    def model(self, values: Sequence[Array]) -> StateSpaceModel:
        params = replace_marks(self.marked, values)
        return params if self.build is None else in_full_precision(self.build)(params)

    def score(self, values: Sequence[Array]) -> tuple[Array, Array, Array]:
        """Each series' log-likelihood, coarseness and status."""
        return _score(self.model(values), self.data, self.rule)

    def loss(self, position: Position) -> Float[Array, ""]:
        return self._loss(self.coordinates.values_at(position))[0].astype(position.dtype)

    def evaluate(self, position: Position) -> Point:
        values, to_coordinates = jax.vjp(self.coordinates.values_at, position)
        (loss, (rounding, *report)), slopes = jax.value_and_grad(self._loss, has_aux=True)(values)
        loss, rounding = (x.astype(position.dtype) for x in (_final(loss), rounding))
        return Point(position, loss, to_coordinates(slopes)[0], rounding, slopes, *report)

    def blank(self, position: Position) -> Point:
        """Stands in for a point that is yet to be evaluated."""
        nan = jnp.full((), jnp.nan, position.dtype)
        slopes = [jnp.zeros(mark.value.shape, position.dtype) for mark in self.coordinates.marks]
        status = jnp.zeros(self.data.ys.shape[:-2], jnp.int32)
        return Point(position, nan, jnp.zeros_like(position), nan, slopes, nan, status)

    def _loss(self, values: Sequence[Array]) -> tuple[Array, tuple[Array, Array, Array]]:
        likelihoods, coarseness, status = self.score(values)
        empty = flag(Status.NO_DATA, jnp.isnan(self.data.ys).all())
        total = spoil(likelihoods.sum().astype(values[0].dtype), empty)
        loss = -self.weight * total
        if self.log_prior is not None:
            log_prior = jnp.asarray(self.log_prior(replace_marks(self.marked, values)))
            check_shape("The result of log_prior", log_prior.shape, ())
            loss -= log_prior
        # Each term is off in proportion to its size, and to its datum beside the noise.
        count, eps = self.data.ys.size, epsilon(total)
        spacing = jnp.minimum(eps * jnp.sqrt(coarseness.mean()), COARSEST_SPACING)
        rounding = 4 * eps * (abs(loss) + count) + count**0.5 * spacing
        return loss, (rounding, total, first_of(status, empty))


@modes.jit
def _score(model: StateSpaceModel, data: Data, rule: Rule) -> tuple[Array, Array, Array]:
    outputs = solve(load(model, data, rule), [])
    return outputs["log_likelihood"], outputs["coarseness"], outputs["status"]


@jax.custom_jvp
def _final(loss: Array) -> Array:
    return loss


@_final.defjvp
def _refuse_derivative(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Forward mode would differentiate the search, which is not to differentiate its result.
    raise TypeError(
        "A fit cannot be differentiated. Pass its arguments through jax.lax.stop_gradient: the "
        "gradient of log_likelihood at the fitted values is then that of the maximum."
    )


def choose(condition: Bool[Array, ""], chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, otherwise)
