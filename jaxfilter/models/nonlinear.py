"""Transitions and observations that a function describes."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx

from jaxfilter.core.angles import Angles
from jaxfilter.core.labels import follow_square, names_of
from jaxfilter.models.functions import as_angles, as_function, as_parameter_or_function
from jaxfilter.models.labelled import Labels
from jaxfilter.models.parameters import Parameter
from jaxfilter.models.versions import Version, version_of


class OfState(eqx.Module):
    """A covariance of `Nonlinear`'s noise that depends on the state.

    `Extended` takes it at the mean, `Unscented` averages it over the sigma points, and draws and
    particles take it at their own states.

    Args:
        function: Of x or (x, u). It returns a matrix, a vector (its diagonal) or a number.

    Examples:
        >>> import jaxfilter as jf
        >>> growth = jf.Nonlinear(lambda x: 1.1 * x, jf.OfState(lambda x: 0.01 * x**2))
    """

    function: Callable

    def __init__(self, function: Callable) -> None:
        self.function = as_function(function, "The function in OfState")

    @property
    def unwrapped(self) -> Callable:
        return getattr(self.function, "unwrapped", self.function)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class Nonlinear(eqx.Module):
    """The map x ↦ function(x) + w, with w ~ N(0, cov).

    Args:
        function: Of one state vector x, or of (x, u) to receive each row of `inputs`. It
            may be a closure, or a pytree such as an equinox module with marked weights.
        cov: A matrix, a vector (its diagonal) or a number; `PerStep` of those; a
            function of u that returns one; or `OfState`. It may be singular.
        angles: The indices of the outputs that are angles, in radians.
        additive: If False, the map is function(x, w) or function(x, u, w), and w has the
            size of `cov`.

    Examples:
        >>> import jax.numpy as jnp, jaxfilter as jf
        >>> def radar(x):
        ...     return jnp.array([jnp.hypot(x[0], x[1]), jnp.arctan2(x[1], x[0])])
        >>> sensor = jf.Nonlinear(radar, [25, 1e-4], angles=[1])
    """

    function: Callable
    cov: Parameter | Callable
    angles: Angles = eqx.field(static=True)
    additive: bool = eqx.field(static=True)
    version: Version | None = eqx.field(static=True, repr=False)
    labels: Labels = eqx.field(static=True, default=Labels(), repr=False)

    def __init__(
        self, function: Callable, cov: Any, angles: Sequence[int] = (), additive: bool = True
    ) -> None:
        if isinstance(cov, OfState) and not additive:
            raise ValueError("OfState is for additive noise. Scale w in the function instead.")
        self.function = as_function(function, "function")
        cov = follow_square(cov, None, "cov", "its index")
        self.labels = Labels(names_of(cov) if additive else None)
        self.cov = as_parameter_or_function(cov, "cov")
        self.angles = as_angles(angles)
        self.additive = additive
        self.version = version_of(self.function, self.cov)


class Density(eqx.Module):
    """An observation with any distribution, for `particle_filter`.

    Args:
        function: log p(y | x) as a function of (y, x) or (y, x, u). A row of `ys` that is
            all NaN is skipped. One that is partly NaN is passed on as it is.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxfilter as jf
        >>> counts = jf.Density(lambda y, x: jax.scipy.stats.poisson.logpmf(y, jnp.exp(x)).sum())
    """

    function: Callable
    version: Version | None = eqx.field(static=True, repr=False)

    def __init__(self, function: Callable) -> None:
        self.function = as_function(function, "function")
        self.version = version_of(self.function)
