"""Sample the Nile's two noise levels with NumPyro. The filter integrates the states out."""

from pathlib import Path

import jax
import numpy as np
import numpyro
from figures import new_figure, save
from numpyro import distributions, infer

import jaxfilter as jf

flow = np.loadtxt(Path(__file__).parent / "data/nile.csv", delimiter=",", skiprows=1)[:, 1]


def nile() -> None:
    wander = numpyro.sample("wander", distributions.HalfNormal(100))
    noise = numpyro.sample("noise", distributions.HalfNormal(300))
    model = jf.StateSpaceModel(jf.Diffuse(1), jf.Linear(1, wander**2), jf.Linear(1, noise**2))
    numpyro.factor("flow", jf.log_likelihood(model, flow))


sampler = infer.MCMC(infer.NUTS(nile), num_warmup=300, num_samples=1000, progress_bar=False)
sampler.run(jax.random.key(0))
draws = sampler.get_samples()
for name, values in draws.items():
    print(f"{name}: {values.mean():.0f} ± {values.std():.0f}")

figure, (axes,) = new_figure()
axes.plot(draws["wander"], draws["noise"], ".", markersize=3, alpha=0.6)
axes.set(title="Draws from the posterior", xlabel="wander of the level", ylabel="noise")
save(figure, "posterior.png")
