"""Learn the Nile's two variances by EM and by gradient, from the same start."""

from pathlib import Path

import numpy as np
import optax
from figures import new_figure, save

import jaxfilter as jf

flow = np.loadtxt(Path(__file__).parent / "data/nile.csv", delimiter=",", skiprows=1)[:, 1]
wander, noise = jf.Linear(1, jf.Positive(100)), jf.Linear(1, jf.Positive(100))
model = jf.StateSpaceModel(jf.Diffuse(1), wander, noise)

fits = {
    "EM alone": jf.fit_em(model, flow, tol=0),
    "Adam": jf.fit(model, flow, optimizer=optax.adam(0.3)),
    "L-BFGS": jf.fit(model, flow),
}
highest = max(fit.log_likelihood for fit in fits.values())

figure, (axes,) = new_figure()
for name, fit in fits.items():
    shortfall = highest - fit.history
    print(f"{name}: {fit.log_likelihood:.3f}, within 0.01 at step {np.argmax(shortfall < 0.01)}")
    axes.semilogy(shortfall, ".-", markersize=3, linewidth=1, label=name)
axes.set(title="Three ways to the same maximum", xlabel="step", xscale="symlog", xlim=(0, 1000))
axes.set(ylabel="log-likelihood below the maximum", ylim=(1e-3, 1e4))
axes.legend(frameon=False)
save(figure, "em.png")
