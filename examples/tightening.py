"""A Gaussian's estimate tightens as the number of samples grows from 10 to 10,000."""

import jax
from figures import new_figure, save

import jaxfilter as jf

truth = jf.Gaussian([1, 2], [[2, 1.2], [1.2, 1]])
samples = jf.gaussian.sample(truth, jax.random.key(1), 10_000)

figure, panels = new_figure(4)
figure.set_figheight(2.8)
for count, axes in zip([10, 100, 1000, 10_000], panels, strict=True):
    found = jf.gaussian.fit(samples[:count])
    errors = abs(found.mean - truth.mean).max(), abs(found.cov - truth.cov).max()
    print("N = {:5}: mean off by {:.3f}, covariance by {:.3f}".format(count, *errors))
    jf.plot.ellipses(truth, samples[:count], axes=axes, color="black", linestyle=":", label="truth")
    jf.plot.ellipses(found, axes=axes, color="C3", label="estimate")
    axes.set(title=f"N = {count:,}", xlim=(-4, 6), ylim=(-2, 6))
panels[0].legend(frameon=False, loc="upper left")
save(figure, "tightening.png")
