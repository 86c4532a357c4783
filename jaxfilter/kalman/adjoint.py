"""The backward recursion for the derivative of the log-likelihood in the predicted mean.

Durbin and Koopman call that derivative r, and its variance N: the adjoint or *costate*,
and the *information*. N is kept as a factor, like any other covariance: multiplied out,
it loses the gradient in R when two precise sensors measure nearly the same thing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxfilter.core import xla
from jaxfilter.core.arrays import product
from jaxfilter.core.matrices import Matrix, Vector, identity
from jaxfilter.core.rounding import drop_noise
from jaxfilter.factors.factor import Factor, add, finite_covariance, rounding, transform
from jaxfilter.factors.operations import Gain, compact
from jaxfilter.kalman.forward import Record
from jaxfilter.kalman.halves import Lookback
from jaxfilter.kalman.system import Rows, Tree


class Information(NamedTuple):
    """N, and N·Cov(x, z) for the sources z of the predicted state x.

    The product has its own recursion, because under a wide prior it is a huge number
    times a tiny one, and under a diffuse prior infinity times zero.
    """

    factor: Factor
    times_cov: Matrix | None


class Byproducts(NamedTuple):
    """What one step back finds on the way.

    Attributes:
        decorrelated: The variance of the costate of the decorrelated innovation.
        times_cov: If the information has it: N'·Cov(x', z) for the next state x', and its
            counterpart for that innovation.
    """

    decorrelated: Factor
    times_cov: tuple[Matrix, Matrix] | None


def no_information(predicted: Factor, looks_back: bool) -> Information:
    """What follows the last step, whose prediction is `predicted`."""
    zeros = jnp.zeros_like(predicted.basis)
    size = len(zeros)
    basis = identity(size, zeros.dtype)
    factor = Factor(basis, zeros[:, :size] if predicted.dense else zeros[:, 0])
    return Information(factor, zeros if looks_back else None)


def step_information(
    later: Information, record: Record, row: Rows
) -> tuple[Information, Byproducts]:
    transition, observation = matrices_of(record, row)
    filtered, after_transition = information_before_transition(later, record.lookback, transition)
    earlier, decorrelated, after_observation = information_before_observation(
        filtered, record, observation
    )
    if after_transition is None or after_observation is None:
        return earlier, Byproducts(decorrelated, None)
    return earlier, Byproducts(decorrelated, (after_transition, after_observation))


def information_before_transition(
    later: Information, lookback: Lookback, matrix: Matrix
) -> tuple[Information, Matrix | None]:
    factor = transform(matrix.T, later.factor)
    if later.times_cov is None:
        return Information(factor, None), None
    times_cov = product(later.times_cov, lookback.reversal.matrix.T)
    if (leak := leak_to_state(lookback)) is not None:
        times_cov += product(finite_covariance(later.factor), leak.T)
    return Information(factor, product(matrix.T, times_cov)), times_cov


def information_before_observation(
    later: Information, record: Record, matrix: Matrix
) -> tuple[Information, Factor, Matrix | None]:
    gain, filtered = record.gain, later.factor
    loading = product(gain.decorrelate, matrix).T
    absorbed = product(gain.matrix.T, filtered.basis)
    kept = filtered.basis - product(loading, absorbed)
    kept = drop_noise(kept, rounding(filtered) * abs(filtered.basis))
    factor = compact(add(Factor(loading, gain.precision), filtered.with_basis(kept)))
    own = Factor(identity(len(gain.precision), kept.dtype), gain.precision)
    decorrelated = add(own, filtered.with_basis(absorbed))
    if later.times_cov is None:
        return Information(factor, None), decorrelated, None
    times_cov = record.lookback.gain.T - product(gain.matrix.T, later.times_cov)
    return (
        Information(factor, later.times_cov + product(loading, times_cov)),
        decorrelated,
        times_cov,
    )


def step_costate(
    later: Vector, record: Record, decorrelated: Vector, row: Rows
) -> tuple[Vector, Vector]:
    """The costates of this step's predicted state and of its predicted observation."""
    transition, observation = matrices_of(record, row)
    filtered = product(transition.T, later)
    return costate_before_observation(filtered, record.gain, decorrelated, observation)


def costate_before_observation(
    later: Vector, gain: Gain, decorrelated: Vector, matrix: Matrix
) -> tuple[Vector, Vector]:
    on_decorrelated = gain.precision * decorrelated - product(gain.matrix.T, later)
    on_observation = product(gain.decorrelate.T, on_decorrelated)
    return later + product(matrix.T, on_observation), on_observation


def step_sources(
    later: Vector, lookback: Lookback, decorrelated: Vector, costate: Vector | None
) -> Vector:
    """The smoothed mean of the sources. `costate`, the next step's, matters to derivatives only."""
    sources = product(lookback.gain, decorrelated) + product(lookback.reversal.matrix, later)
    leak = leak_to_state(lookback)
    return sources if leak is None or costate is None else sources + product(leak, costate)


def without_overflow(arrays: Tree, row: Rows) -> Tree:
    """In the padding after a series, what has overflowed is multiplied by zero."""
    is_blank = ~row.observed.any()

    def finite(x: Array) -> Array:
        return jnp.where(is_blank & ~jnp.isfinite(x), jnp.zeros_like(x), x)

    return xla.shortcut(is_blank, lambda: jax.tree.map(finite, arrays), lambda: arrays)


def leak_to_state(lookback: Lookback) -> Matrix | None:
    """The covariance of the reversal's residual with the next state."""
    leak = lookback.reversal.leak
    return None if leak is None else product(leak, lookback.next_basis.T)


def matrices_of(record: Record, row: Rows) -> tuple[Matrix, Matrix]:
    return record.matrices or (row.stages[0].matrix, row.stages[1].matrix)
