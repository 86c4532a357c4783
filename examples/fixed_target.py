"""Locate a fixed target from four sweeps of a radar, by every estimator.

The radar's range is good and its bearing is poor, so the likelihood is an arc.
"""

from functools import partial

import jax
import jax.numpy as jnp
from figures import new_figure, save

import jaxfilter as jf

radar, prior = jf.range_bearing([2**2, 0.15**2]), jf.Gaussian([80, 60], 15**2)
key = jax.random.key(0)


def as_rows(ys: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each sweep as two linear measurements: along its own line of sight, and across it."""
    ranges, cos, sin = ys[:, 0], jnp.cos(ys[:, 1]), jnp.sin(ys[:, 1])
    design = jnp.vstack([jnp.c_[cos, sin], jnp.c_[-sin, cos]])
    return design, jnp.r_[ranges, 0 * ranges], jnp.r_[0 * ranges + 4, (0.15 * ranges) ** 2]


estimators = {
    "least squares": lambda ys: jf.least_squares(*as_rows(ys)),
    "recursive": lambda ys: jf.recursive_least_squares(*as_rows(ys)).mean[-1],
    "maximum likelihood": partial(jf.maximum_likelihood, radar, start=prior.mean),
    "MAP": partial(jf.maximum_a_posteriori, prior, radar),
    "linear MMSE": partial(jf.linear_mmse, prior, radar, method=jf.Unscented()),
    "sampled MMSE": partial(jf.sampled_mmse, prior, radar, key=key, samples=1000),
}

figure, (clouds, bars) = new_figure(2)
for name, estimator in estimators.items():
    found = jf.assess(estimator, radar, prior, key=key, trials=1000, measurements=4)
    error = jnp.trace(found.mean_square) ** 0.5
    print(f"{name:18} bias {jnp.linalg.norm(found.bias):.2f}, root mean square error {error:.2f}")
    colour = bars.barh(name, error)[0].get_facecolor()
    jf.plot.ellipses(jf.Gaussian(found.bias, found.cov), levels=[0.95], axes=clouds, color=colour)

bound = jnp.trace(jf.cramer_rao(radar, prior.mean, measurements=4)) ** 0.5
bars.axvline(bound, color="black", linestyle=":")
bars.set(title="Beside the Cramér-Rao bound", xlabel="root mean square error")
bars.invert_yaxis()
clouds.set(title="95% of the errors", xlabel="east", ylabel="north", aspect="equal")
save(figure, "fixed_target.png")
