"""Find noise variances at which a nonlinear filter keeps track, by the loss alone.

A filter that has lost track is chaotic: its gradient is huge, and tells nothing. Its loss
still shows which way is better, over a long step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxfilter.learning.coordinates import Position
from jaxfilter.learning.objective import Point

_STEP = 3.0  # in the logarithm of a variance; it grows with each round that finds nothing
_LEAST_GAIN = 1.0
_MOST_ROUNDS = 16
_MOST_IDLE_ROUNDS = 4


class Scout(NamedTuple):
    """Each round moves each of the `noises` up and down, and then all of them together."""

    noises: Bool[Array, " count"]
    trials: Int[Array, ""]
    idle: Int[Array, ""]

    @property
    def round(self) -> Int[Array, ""]:
        return 2 * (self.noises.sum() + 1)

    def is_finished(self, best: Point) -> Bool[Array, ""]:
        patience = jnp.where(best.is_finite, 1, _MOST_IDLE_ROUNDS)
        return (self.idle >= patience * self.round) | (self.trials >= _MOST_ROUNDS * self.round)


def propose(scout: Scout, best: Point) -> Position:
    which, down = jnp.divmod(scout.trials % scout.round, 2)
    moved = scout.noises & ((which == 0) | (jnp.cumsum(scout.noises) == which))
    steps = moved * jnp.where(down, -1, 1) * (1 + scout.idle // scout.round)
    return best.position + _STEP * steps.astype(best.position.dtype)


def absorb(scout: Scout, best: Point, trial: Point) -> tuple[Scout, Bool[Array, ""]]:
    """Also says whether the trial is the new best point."""
    better = jnp.isfinite(trial.loss) & ~(trial.loss > best.loss - _LEAST_GAIN)
    return Scout(scout.noises, scout.trials + 1, jnp.where(better, 0, scout.idle + 1)), better
