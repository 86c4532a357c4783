"""A user's function in a form that the loops can batch, differentiate and compile."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jaxtyping import Array, Float

from jaxfilter.core.angles import Angles, wrap
from jaxfilter.core.arrays import in_full_precision
from jaxfilter.kernel.cotangents import forgiving_throughout
from jaxfilter.kernel.jaxprs import opened, primitives_in
from jaxfilter.kernel.rolled.interpreter import can_hold

Mode: TypeAlias = Literal["forward", "reverse"] | None

# Beyond the second, a series' weights and their gradient no longer stay in a core's cache.
_MOST_CONSTANTS_IF_SMALL, _MOST_CONSTANTS_IN_A_LOOP = 512, 40_000


class Traced(eqx.Module):
    """A function of vectors, apart from the arrays that it held or closed over.

    Attributes:
        constants: Those arrays. Like any others, they may differ between series.
        mode: How its Jacobian can be found, if at all.
    """

    constants: tuple[Array, ...]
    jaxpr: Jaxpr = eqx.field(static=True)
    mode: Mode = eqx.field(static=True)

    @property
    def size(self) -> int:
        """Of the output."""
        return self.jaxpr.outvars[0].aval.size  # type: ignore[attr-defined]

    @property
    def is_small(self) -> bool:
        """Whether a gradient in its constants can be afforded for each series and step."""
        return self._count_constants() <= _MOST_CONSTANTS_IF_SMALL

    @property
    def suits_a_kernel(self) -> bool:
        """For a whole pass on a CPU, in which each series has one gradient in the constants."""
        is_moderate = self._count_constants() <= _MOST_CONSTANTS_IN_A_LOOP
        return self.is_small or (is_moderate and can_hold(self.jaxpr))

    def _count_constants(self) -> int:
        return sum(x.aval.size for x in self.jaxpr.invars[: len(self.constants)])  # type: ignore[attr-defined]

    def __call__(self, *vectors: Array | None) -> Array:
        evaluate = partial(jax.core.eval_jaxpr, self.jaxpr, ())
        # As one operation, a wide network is left whole to XLA.
        whole = evaluate if self.is_small else jax.jit(evaluate)
        return whole(*self.constants, *jax.tree.leaves(vectors))[0]


class Map(NamedTuple):
    """A function of one vector, to be used near `centre`, with `size` outputs."""

    apply: Callable[[Array], Array]
    centre: Float[Array, " n"]
    size: int
    mode: Mode
    angles: Angles = ()

    def __call__(self, point: Float[Array, " n"]) -> Float[Array, " m"]:
        """Its angles are within half a turn of those at the centre, so they can be averaged."""
        value = self.apply(point)
        if not self.angles:
            return value
        change = jax.lax.stop_gradient(value - self.apply(self.centre))
        return value - (change - wrap(change, self.angles))

    def taylor(self) -> tuple[Float[Array, " m"], Float[Array, "m n"]]:
        """The value and the Jacobian at the centre. A function that has none gets zeros."""
        if self.mode is None:
            value = self.apply(self.centre)
            return value, jnp.zeros((len(value), len(self.centre)), value.dtype)
        differentiate = jax.jacfwd if self.mode == "forward" else jax.jacrev
        slope, value = differentiate(lambda x: (self.apply(x),) * 2, has_aux=True)(self.centre)
        return value, slope


def trace(function: Callable[..., Array], *arguments: Any) -> Traced:
    """Trace `function` on arguments of these shapes, of which some may be None."""
    closed = in_full_precision(jax.make_jaxpr(function))(*arguments)
    # An output that is missing, or a particle that is lost, need not have a derivative.
    closed = jax.make_jaxpr(partial(forgiving_throughout, closed))(*jax.tree.leaves(arguments))
    traced = Traced(tuple(map(jnp.asarray, closed.consts)), opened(closed), None)

    def slope(traced: Traced, x: Array, *others: Array | None) -> tuple:
        return jax.jvp(lambda x: traced(x, *others), (x,), (x,))

    try:
        derivative = jax.make_jaxpr(slope)(traced, *arguments)
    except (ValueError, NotImplementedError):  # what JAX raises for a missing rule
        return traced
    # It comes from a custom_vjp, which has no forward mode.
    mode: Mode = "reverse" if "custom_lin" in primitives_in(derivative) else "forward"
    return Traced(traced.constants, traced.jaxpr, mode)
