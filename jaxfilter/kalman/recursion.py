"""What the time loop takes and returns.

A step has two halves. The covariance half is costly and does not depend on the values
observed. The mean half is cheap and applies the gains that the first half made.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree


class Recursion(NamedTuple):
    """The two halves of a step, which both see that step's row of the inputs.

    Attributes:
        covariance_step: (state, row, record) -> (state, gains, record). A forward pass
            returns the record, and a backward pass receives it.
        mean_step: (carry, gains, row) -> (carry, outputs).
        is_close: (state, state, relative tolerance) -> whether they agree.
        pattern: Of a forward pass: row -> an array that is equal for rows that have the
            same covariance step.
    """

    covariance_step: Callable[[Any, Any, Any], tuple[Any, Any, Any]]
    mean_step: Callable[[Any, Any, Any], tuple[Any, Any]]
    is_close: Callable[[Any, Any, float], Bool[Array, ""]]
    pattern: Callable[[Any], Array] | None = None


class Schedule(NamedTuple):
    """How to run a recursion.

    Attributes:
        constant: Whether the model is the same at all steps, so that its covariances may settle.
        kept: For how many of the last steps to return outputs, if not for all.
        fused: Whether the loop is to be a kernel of its own.
        split: Whether each half takes its own loop, so that a batch runs the first only once.
        pieces: Whether a step that is too large for a kernel has kernels for its algebra.
    """

    constant: bool = False
    kept: int | None = None
    fused: bool = False
    split: bool = False
    pieces: bool = False


class Tape(NamedTuple):
    """The records of a forward pass. Steps that have the same `slots` have the same record."""

    records: PyTree
    slots: Int[Array, " steps"] | None


class Pass(NamedTuple):
    state: PyTree
    carry: PyTree
    outputs: PyTree
    tape: Tape


# A loop's kernel is known by its functions, so equal settings must give the very same ones.
reused = functools.lru_cache(256)


def means_only(mean_step: Callable[[Any, None, Any], tuple[Any, Any]]) -> Recursion:
    return Recursion(lambda *_: (None, None, None), mean_step, lambda *_: jnp.array(True))


def undivided(step: Callable[[Any, Any, Any], tuple[Any, Any, Any]]) -> Recursion:
    """Where covariances depend on the means: (state, row, record) -> (state, outputs, record)."""
    return Recursion(step, lambda _, outputs, __: (None, outputs), lambda *_: jnp.array(False))


def split(inputs: PyTree) -> tuple[PyTree, PyTree]:
    """The inputs that have a row per step, and the one row of each of the others."""
    varying, constant = eqx.partition(inputs, lambda x: x.shape[0] > 1)
    return varying, jax.tree.map(lambda x: x[0], constant)


merge = eqx.combine
