"""Read the fields of one part of a model as arrays with a series and a time axis.

A wrong shape raises here, at trace time. A wrong value becomes a bit of the status.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jaxfilter.core.arrays import check_shape, product
from jaxfilter.core.batching import for_each
from jaxfilter.core.status import Status, flag, spoil
from jaxfilter.factors.covariance import Noise, factor_diagonal, factor_matrix
from jaxfilter.inference.data import Clock
from jaxfilter.inference.inputs import suited_to
from jaxfilter.models.continuous import Continuous
from jaxfilter.models.functions import accepts
from jaxfilter.models.nonlinear import OfState
from jaxfilter.models.parameters import PerStep

Shape: TypeAlias = tuple[int | str, ...]
Rows: TypeAlias = Float[Array, "#series #steps *shape"]

_SYMBOLS = {
    "transition.matrix": "F",
    "transition.cov": "Q",
    "observation.matrix": "H",
    "observation.cov": "R",
}


@dataclass
class Fields:
    """A reader that remembers the faults in what it has read.

    Attributes:
        name: "transition" or "observation".
        inputs: A table or a pytree, whose arrays have the axes of series and steps.
        shift: Whether row t + 1 of whatever varies becomes row t.
    """

    name: str
    part: Any
    states: int
    dtype: jnp.dtype
    steps: int = 1
    inputs: PyTree = None
    clock: Clock | None = None
    shift: bool = False
    status: Int[Array, " #series"] = field(default_factory=lambda: jnp.zeros(1, jnp.int32))

    def read(self, name: str, *shapes: Shape) -> Rows:
        """The field, which must have one of these shapes at each step."""
        value, title = getattr(self.part, name), label(self.name, name)
        reason = f" in a model with {self.states} states"
        if isinstance(value, PerStep):
            rows, reason = jnp.asarray(value.value), f"{reason}, with one row per step"
            series = rows.shape[: value.batch_axes]
            options = [(*series, self.steps, *option) for option in shapes]
            check_shape(title, rows.shape, *options, reason=reason)
            rows = self._advance(rows if series else rows[None])
        else:
            rows = self._call(value, title) if callable(value) else value[None, None]
            check_shape(title, rows.shape[2:], *shapes, reason=reason)
        self._note(Status[f"NONFINITE_{self.name.upper()}"], ~jnp.isfinite(rows))
        return rows

    def read_inputs(self, user: str) -> PyTree:
        if self.inputs is None:
            raise ValueError(f"{user}, so the call needs inputs.")

        def read(rows: Rows) -> Rows:
            self._note(Status.NONFINITE_INPUTS, ~jnp.isfinite(rows := self._advance(rows)))
            return _finite(rows)

        return jax.tree.map(read, self.inputs)

    def read_noise(self, size: int | None) -> Noise:
        """The noise of `size` outputs, or of as many as its covariance has."""
        driving = None
        if getattr(self.part, "driving", None) is not None:
            driving = self.read("driving", (size or "outputs", "noises"))
            size = driving.shape[-1]
        name = "diffusion" if isinstance(self.part, Continuous) else "cov"
        cov = self.read(name, (size or "noises",) * 2, (size or "noises",), ())
        size = size or (*cov.shape[2:], 1)[0]
        check_shape(label(self.name, name), cov.shape[2:], (size, size), (size,), ())
        noise, status = factor_rows(self.name, cov, size)
        self.status |= status
        noise = noise._replace(cov=_finite(noise.cov))
        if driving is None:
            return noise
        cov = product(product(driving, noise.cov), driving.mT)
        return Noise(cov, product(driving, noise.basis), noise.weights)

    def read_gaps(self) -> Rows:
        if self.clock is not None:
            gaps = self._advance(self.clock.gaps)
        elif self.part.dt is not None:
            gaps = self.read("dt", ())
        else:
            raise ValueError(
                "The transition is Continuous, so the call needs times (or dt, to predict one "
                "step). For equal gaps, give the transition its dt."
            )
        self._note(Status.NONFINITE_TIMES, ~jnp.isfinite(gaps))
        self._note(Status.BACKWARD_TIMES, gaps < 0)
        return jnp.where(jnp.isfinite(gaps) & (gaps >= 0), gaps, 0)

    def _call(self, function: Callable, title: str) -> Rows:
        if isinstance(function, OfState):
            raise ValueError(f"{title} is OfState, which only Nonlinear takes.")

        def call(*arguments: Array) -> Array:
            return jnp.asarray(self.part.version.call(function, *arguments), self.dtype)

        if not (accepts(function, 1) and (self.inputs is not None or not accepts(function, 0))):
            return call()[None, None]
        inputs = suited_to(call, self.read_inputs(f"{title} is a function of u"), self.dtype)
        inputs = jax.tree.map(lambda x: x[:, : self.steps - self.shift], inputs)
        rows = for_each(jax.vmap(call), inputs)
        return _extend(rows, self.steps)

    def _advance(self, rows: Rows) -> Rows:
        return _extend(rows[:, 1:], self.steps) if self.shift else rows

    def _note(self, status: Status, where: Array) -> None:
        self.status |= flag(status, where.reshape(len(where), -1).any(1))


def live_steps(steps: int, shift: bool, dtype: jnp.dtype) -> Rows:
    """1 at each step that exists, which the transition after the last does not."""
    return (jnp.arange(steps)[None] < steps - shift).astype(dtype)


def factor_rows(name: str, cov: Rows, size: int) -> tuple[Noise, Int[Array, " #series"]]:
    """Factor a matrix, a diagonal or a number in each row of `cov`."""
    if cov.ndim == 4 and size > 1:
        noise, defects = jax.vmap(jax.vmap(factor_matrix))(cov)
    else:
        variances = jnp.broadcast_to(cov.reshape(*cov.shape[:2], -1), (*cov.shape[:2], size))
        noise, defects = jax.vmap(jax.vmap(factor_diagonal))(variances)
        noise = noise._replace(basis=noise.basis[:1, :1])
    status = flag(Status[f"ASYMMETRIC_{name.upper()}"], defects.asymmetric.any(1))
    status |= flag(Status[f"INDEFINITE_{name.upper()}"], defects.indefinite.any(1))
    return noise._replace(weights=spoil(noise.weights, status[:, None, None])), status


def or_number(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [shape, ()] if math.prod(shape) == 1 else [shape]


def label(part: str, name: str) -> str:
    path = f"{part}.{name}"
    return f"{path} ({_SYMBOLS[path]})" if path in _SYMBOLS else path


def _finite(rows: Rows) -> Rows:
    """The status has the fault. Left in, it would reach the gradient in what series share."""
    return jnp.where(jnp.isfinite(rows), rows, jnp.zeros_like(rows))


def _extend(rows: Rows, steps: int) -> Rows:
    return jnp.pad(rows, [(0, 0), (0, steps - rows.shape[1])] + [(0, 0)] * (rows.ndim - 2))
