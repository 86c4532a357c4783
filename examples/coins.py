"""Learn two coins' biases from five sets of ten tosses, not knowing which coin gave which.

The counts are from Do and Batzoglou, Nature Biotechnology 26, 897-899 (2008).
"""

import jax
import numpy as np
from figures import new_figure, save

import jaxfilter as jf

heads = [5, 9, 8, 4, 7]
# Only the biases are marked, so each coin stays equally likely to be picked.
coins = jf.BinomialMixture([0.5, 0.5], jf.Probability([0.6, 0.5]), trials=10)

path = [coins.probabilities.value]
for step in range(1, 11):
    fit = jf.fit_em(coins, heads, max_steps=1)
    coins = fit.marked
    path.append(fit.model.probabilities)
    print("step {:2}: {:.3f} {:.3f}".format(step, *path[-1]))


def log_likelihood(biases: jax.Array) -> jax.Array:
    return jf.BinomialMixture([0.5, 0.5], biases, trials=10).log_density(heads).sum()


grid = np.stack(np.meshgrid(*[np.linspace(0.35, 0.95, 80)] * 2))
heights = jax.vmap(log_likelihood)(grid.reshape(2, -1).T).reshape(80, 80)

figure, (surface, shares) = new_figure(2)
surface.contour(*grid, heights, heights.max() - np.array([4, 2, 1, 0.5, 0.2, 0.05]), linewidths=0.8)
surface.plot(*np.transpose(path), ".-", color="C3")
surface.set(title="Ten steps up the likelihood", xlabel="bias of coin A", ylabel="bias of coin B")
shares.bar([f"{count} heads" for count in heads], fit.model.responsibilities(heads)[:, 0])
shares.set(title="Which coin was it?", ylabel="probability of coin A", ylim=(0, 1))
save(figure, "coins.png")
