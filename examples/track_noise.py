"""Learn Q and R from a batch of tracks of unequal length, with standard errors."""

import jax
import numpy as np
from figures import new_figure, save

import jaxfilter as jf


def tracker(acceleration: object, sensor: object) -> jf.StateSpaceModel:
    prior = jf.Gaussian([0, 0, 0, 0], [100, 100, 1, 1])
    motion = jf.constant_velocity(acceleration, dt=1)
    return jf.StateSpaceModel(prior, motion, jf.Linear(np.eye(2, 4), sensor))


Q, R = np.array([[0.04, -0.01], [-0.01, 0.02]]), np.array([[9, 3], [3, 4]])
keys = jax.random.split(jax.random.key(0), 50)
states, ys = map(np.array, jax.vmap(lambda key: jf.simulate(tracker(Q, R), key, 80))(keys))
ys[np.arange(80) >= np.linspace(40, 80, 50)[:, None]] = np.nan

guess = tracker(jf.Covariance(np.eye(2)), jf.Covariance(np.eye(2)))
fit = jf.fit(guess, ys)
print(fit.summary())

figure, (track, estimates) = new_figure(columns=2)
track.plot(*ys[-1].T, ".", color="0.6", label="measured")
track.plot(*states[-1, :, :2].T, "k", linewidth=1, label="true")
for name, model in ("guessed", guess), ("learned", fit.model):
    positions = jf.smooth(model, ys[-1]).mean[:, :2]
    error = np.sqrt(np.square(positions - states[-1, :, :2]).sum(1).mean())
    print(f"{name} noise: position error {error:.2f}")
    track.plot(*positions.T, label=f"{name} noise")
track.set(title="One of 50 tracks, smoothed", xlabel="x", ylabel="y")
track.legend(frameon=False)

entries = np.tril_indices(2)
estimate, *ends = (
    np.r_[(model.transition.diffusion / Q)[entries], (model.observation.cov / R)[entries]]
    for model in (fit.model, *fit.interval(0.95))
)
names = [f"${matrix}_{{{axes}}}$" for matrix in "QR" for axes in ("xx", "xy", "yy")]
estimates.axhline(1, color="black", linewidth=1)
estimates.vlines(names, *ends)
estimates.plot(names, estimate, "o")
estimates.set(title="Estimates and 95% intervals", ylabel="estimate / truth")
save(figure, "track_noise.png")
