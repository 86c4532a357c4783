"""Power spectral densities: estimated from data, and a linear model's own.

Both are one-sided and in cycles per step, so that the area from 0 to ½ is the variance.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxfilter.core.arrays import as_float_array, check_count, is_traced, product
from jaxfilter.core.status import reported, spoil
from jaxfilter.inference.analysis import without_data
from jaxfilter.kernel import modes
from jaxfilter.models.parameters import varies_in_time
from jaxfilter.models.state_space import StateSpaceModel
from jaxfilter.timeseries.processes import read_deviations

_SEGMENT = 256
_MOST_ENTRIES_AT_ONCE = 1 << 20


class Spectrum(NamedTuple):
    frequencies: Float[Array, " frequencies"]
    density: Float[Array, "... frequencies"]


def power_spectrum(x: Any, segment: int = _SEGMENT) -> Spectrum:
    """Welch's estimate for `x` [..., steps], from Hann windows of `segment` steps.

    The series' mean is removed, rather than each segment's.
    """
    x = read_deviations(x, "x")
    if not is_traced(x) and np.isnan(x).any():
        raise ValueError(
            "x has gaps, which Welch's method cannot take. Fit a model, and use model_spectrum "
            "or its fill_gaps."
        )
    return _welch(x, min(check_count("segment", segment, numbers=0), x.shape[-1]))


def model_spectrum(model: StateSpaceModel, frequencies: Any = None) -> Spectrum:
    """Of each sensor of a linear model, as [sensors, frequencies]. A unit root is a pole.

    The default frequencies are those of `power_spectrum`, but for zero.

    Examples:
        >>> import jaxfilter as jf
        >>> ar = jf.SARIMAX((1, 0, 0)).build({"ar": 0.5, "sigma2": 1})
        >>> print(f"{jf.model_spectrum(ar, [0]).density[0, 0]:.2f}")
        8.00
    """
    frequencies = np.fft.rfftfreq(_SEGMENT)[1:] if frequencies is None else frequencies
    return reported(*_model_spectrum(model, as_float_array(frequencies, "frequencies").ravel()))


@partial(modes.jit, static_argnames="segment")
def _welch(x: Array, segment: int) -> Spectrum:
    from jax.scipy.signal import welch  # slow to import

    return Spectrum(*welch(x, nperseg=segment, detrend=False))  # type: ignore[arg-type]


@modes.jit
def _model_spectrum(model: StateSpaceModel, frequencies: Array) -> tuple[Spectrum, Array]:
    if varies_in_time(model) or not model.is_linear:
        raise ValueError("Only a linear model without PerStep arrays has a spectrum.")
    system, status, *_ = without_data(model, 1)
    transition, observation = jax.tree.map(lambda x: x[0, 0], system.rows.stages)
    size = len(transition.matrix)

    def density(frequency: Array) -> Array:
        shift = jnp.exp(2j * np.pi * frequency) * jnp.eye(size, dtype=frequency.dtype)
        response = jnp.linalg.solve((shift - transition.matrix).T, observation.matrix.T).T
        signal = (product(response, transition.noise.cov) * response.conj()).real.sum(1)
        return 2 * (
            jnp.where(jnp.isnan(signal), jnp.inf, signal) + observation.noise.cov.diagonal()
        )

    at_once = max(min(_MOST_ENTRIES_AT_ONCE // size**2, len(frequencies)), 1)
    densities = lax.map(density, frequencies, batch_size=at_once).T
    return Spectrum(frequencies, spoil(densities, status[0])), status[0]
