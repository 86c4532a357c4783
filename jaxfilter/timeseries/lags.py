"""Lag polynomials, and the mark that keeps one stationary or invertible."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxfilter.learning.marks import ANGLE_STRIDE, Mark

# So that rounding cannot put a root on the unit circle.
_LARGEST_PARTIAL = 1 - 1e-8


class Lags(Mark):
    """The coefficients of a stationary AR or, with a `sign` of -1, an invertible MA polynomial.

    The coordinates are the angles whose sines are the partial autocorrelations (Barndorff-
    Nielsen and Schou, 1973). In them, each observation has an information of about one.

    Attributes:
        used: 0 for the last lags, if a model of lower order is to run in the same code.
    """

    used: Float[Array, " order"]
    sign: int = eqx.field(static=True)

    def __init__(self, order: int, sign: int = 1) -> None:
        self.value, self.used = np.zeros(order), np.ones(order)  # type: ignore[assignment]
        self.fixed, self.sign = (), sign

    @property
    def stride(self) -> float:
        return ANGLE_STRIDE

    def _to_grid(self, value: Array) -> Array:
        return jnp.arcsin(partials_of(self.sign * value))

    def _from_grid(self, grid: Array) -> Array:
        partials = _LARGEST_PARTIAL * self.used * jnp.sin(grid)
        if len(partials) == 1:
            return self.sign * partials

        def add(found: Array, lag: Array) -> tuple[Array, None]:
            return lengthen(found, lag, partials[lag]), None

        return self.sign * lax.scan(add, jnp.zeros_like(partials), jnp.arange(len(partials)))[0]


def lengthen(coefficients: Array, order: Array, partial: Array) -> Array:
    """From an AR of this order, padded with zeros, to the next (Durbin, 1960)."""
    longer = coefficients - partial * jnp.roll(coefficients[::-1], order)
    return jnp.where(jnp.arange(len(longer)) == order, partial, longer)


def partials_of(coefficients: Any, most: float = np.inf) -> Any:
    """The partial autocorrelations of ARs along the last axis, each clipped to `most`."""
    xp, partials = coefficients.__array_namespace__(), [coefficients[..., :0]]
    while coefficients.shape[-1]:
        last, rest = xp.clip(coefficients[..., -1:], -most, most), coefficients[..., :-1]
        coefficients = (rest + last * rest[..., ::-1]) / (1 - last * last)
        partials.insert(0, last)
    return xp.concatenate(partials, axis=-1)


def check_stationary(name: str, coefficients: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        if not (abs(partials_of(coefficients)) < 1).all():
            raise ValueError(
                f"{name} is {coefficients}, which is not stationary. Difference the series instead."
            )


def multiply(ordinary: Array, seasonal: Array, period: int, degree: int) -> Float[Array, " lags"]:
    """(1 + Σ ordinary·Bⁱ)(1 + Σ seasonal·Bˢʲ), from lag 0 to `degree`."""
    first, second = (jnp.pad(x, (1, 0), constant_values=1) for x in (ordinary, seasonal))
    terms = [
        jnp.pad(factor * first, (period * j, degree + 1 - period * j - len(first)))
        for j, factor in enumerate(second)
    ]
    return sum(terms[1:], terms[0])


def differences(count: int, lag: int = 1) -> Float[np.ndarray, " lags"]:
    """(1 - Bˡᵃᵍ) to the power of `count`."""
    if not count:
        return np.ones(1)
    return np.convolve(np.r_[1, np.zeros(lag - 1), -1], differences(count - 1, lag))


def apply(polynomial: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The polynomial's filter along axis 1, which loses as many steps as its degree."""
    degree = len(polynomial) - 1
    steps = max(values.shape[1] - degree, 0)
    lags = np.flatnonzero(polynomial)
    return np.asarray(sum(polynomial[i] * values[:, degree - i :][:, :steps] for i in lags))


def companion(coefficients: Float[Array, " n"]) -> Float[Array, "n n"]:
    """The transition of an AR whose first state is the series (Harvey, 1989)."""
    size = len(coefficients)
    return jnp.eye(size, k=1, dtype=coefficients.dtype).at[:, 0].set(coefficients)
