"""Learn the noise of the Nile's annual flow by gradient, smooth it and plot it."""

from pathlib import Path

import numpy as np
from figures import new_figure, save

import jaxfilter as jf

years, flow = np.loadtxt(Path(__file__).parent / "data/nile.csv", delimiter=",", skiprows=1).T

# A level that wanders, seen through noise. Both variances start at 1.
model = jf.StateSpaceModel(
    prior=jf.Diffuse(1),
    transition=jf.Linear([[1.0]], jf.Positive(1.0)),
    observation=jf.Linear([[1.0]], jf.Positive(1.0)),
)
fit = jf.fit(model, flow)
print(fit.summary())

level = jf.smooth(fit.model, flow)
for t in (0, -1):
    print(f"level in {years[t]:.0f}    {level.mean[t, 0]:.1f} ± {level.std[t, 0]:.1f}")

figure, (axes,) = new_figure()
jf.plot.states(level, flow, times=years, label="smoothed level, with 95%", axes=axes)
axes.set(title="The Nile at Aswan", xlabel="year", ylabel="annual flow, $10^8$ m³")
save(figure, "nile.png")
