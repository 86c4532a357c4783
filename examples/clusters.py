"""Choose the number of clusters by BIC, and draw the mixture that wins."""

import jax
from figures import new_figure, save

import jaxfilter as jf

covs = [[[1, 0.8], [0.8, 1]], [[0.4, 0], [0, 2]], [[2, -0.5], [-0.5, 0.4]]]
truth = jf.GaussianMixture([0.5, 0.3, 0.2], [[0, 0], [4, 1], [0, 4]], covs)
x = truth.sample(jax.random.key(0), 600).x

best = min((jf.fit_gaussian_mixture(x, count) for count in (2, 3, 4)), key=lambda fit: fit.bic)
print(f"lowest BIC: {len(best.model.weights)} components")

figure, (labelled, density) = new_figure(2)
jf.plot.clusters(best.model, x, axes=labelled).set_title("Clusters")
jf.plot.contours(best.model, x, axes=density).set_title("Density")
save(figure, "clusters.png")
