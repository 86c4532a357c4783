"""Bring the noise variances to the scale of the data, before anything else moves.

With variances that are far off, a descent bends the other parameters to make up for them,
and ends at a poor local maximum. So each variance first goes, by the sign of its gradient
alone, to a little above its best value. One that the data hardly notice thus rises until
they do, and the result depends little on the start or on units.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxfilter.core.arrays import dotted
from jaxfilter.learning.coordinates import Position
from jaxfilter.learning.marks import LOG_STRIDE
from jaxfilter.learning.objective import Objective, Point

# As a variance grows, the slope of the loss in its logarithm rises to half the number of
# values that it affects. So this is within reach even for one value.
_LEAST_SLOPE = 0.25
_SHARE_OF_VALUES = 1 / 12
_MOST_TRIALS = 30
_FINEST_MOVE = 0.6


class Balance(NamedTuple):
    move: Position
    slope: Position
    target: Float[Array, ""]
    trials: Int[Array, ""]

    @property
    def finished(self) -> Bool[Array, ""]:
        return (abs(self.move) < _FINEST_MOVE).all() | (self.trials >= _MOST_TRIALS)


def find_noises(objective: Objective, position: Position) -> Bool[Array, " count"]:
    """The log coordinates that reach a covariance."""

    def noise(position: Position) -> Float[Array, ""]:
        model = objective.model(objective.coordinates.values_at(position))
        return jnp.asarray(
            sum(
                abs(leaf).sum()
                for path, leaf in jax.tree.leaves_with_path(model)
                if eqx.is_inexact_array(leaf) and {"cov", "diffusion"} & {*dotted(path).split(".")}
            ),
            position.dtype,
        )

    return (objective.coordinates.strides == LOG_STRIDE) & (jax.grad(noise)(position) != 0)


def begin(objective: Objective, first: Point, noises: Bool[Array, " count"]) -> Balance:
    chosen = noises & (first.gradient != 0)
    target = _SHARE_OF_VALUES * (~jnp.isnan(objective.data.ys)).sum() / jnp.maximum(chosen.sum(), 1)
    target = jnp.maximum(target, _LEAST_SLOPE).astype(first.loss.dtype)
    move = chosen * jnp.where(first.gradient < target, 1, -1).astype(target.dtype)
    return Balance(move, first.gradient, target, jnp.int32(0))


def absorb(balance: Balance, trial: Point) -> Balance:
    """A move lengthens while it keeps its way, and otherwise turns round and halves."""
    slope, move = trial.gradient, balance.move
    levelled_off = abs(slope - balance.slope) < abs(move) * slope / 10
    too_small = slope < jnp.where(levelled_off, _LEAST_SLOPE, balance.target)
    onwards = trial.is_finite & (too_small == (move > 0))
    move = jnp.clip(jnp.where(onwards, 1.5 * move, -move / 2), -LOG_STRIDE, LOG_STRIDE)
    return balance._replace(move=move, slope=slope, trials=balance.trials + 1)
