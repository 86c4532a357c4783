"""The ready-made models equal their closed forms."""

import itertools

import jax
import numpy as np
import pytest
from scipy.linalg import expm

import jaxfilter as jf
from tests.helpers import close

pytestmark = pytest.mark.quick_compilation


def predicted(transition, mean, cov=0, **options):
    sensor = jf.Linear(np.eye(1, len(mean)), 1)
    model = jf.StateSpaceModel(jf.Gaussian(mean, cov), transition, sensor)
    return jf.predict(model, model.prior, **options)


def test_constant_velocity_and_acceleration():
    belief = predicted(jf.constant_velocity([1, 2], dt=3), [1, 2, 3, 4])
    close(belief.mean, [10, 14, 3, 4])
    close(belief.cov, np.kron([[9, 4.5], [4.5, 3]], np.diag([1, 2])))
    belief = predicted(jf.constant_acceleration(1, axes=1), [1, 2, 3], dt=2)
    close(belief.mean, [11, 8, 3])
    close(belief.cov, [[32 / 20, 2, 8 / 6], [2, 8 / 3, 2], [8 / 6, 2, 2]])


@pytest.mark.parametrize("in_model", [True, False], ids=["arc", "integrated"])
def test_coordinated_turn(in_model):
    motion = jf.coordinated_turn(0, 0, dt=2 if in_model else None)

    def arc(rate):
        drift = np.eye(4, k=2) + rate * np.kron(np.diag([0, 1]), [[0, -1], [1, 0]])
        return np.r_[expm(2 * drift) @ [1, 2, 3, 4], rate]

    for rate in (0, 1e-9, 0.24, 0.26, -2):
        belief = predicted(motion, [1, 2, 3, 4, rate], [0, 0, 0, 0, 1], dt=None if in_model else 2)
        close(belief.mean, arc(rate), 1e-7)
        close(belief.cov[4], (arc(rate + 1e-5) - arc(rate - 1e-5)) / 2e-5, 1e-6)
    noisy = jf.coordinated_turn(3, 5, dt=2 if in_model else None)
    cov = predicted(noisy, [0] * 5, [0] * 5, dt=None if in_model else 2).cov
    close(cov[:4, :4], 3 * np.kron([[8 / 3, 2], [2, 2]], np.eye(2)))
    close(cov[4, 4], 10)


def test_range_bearing_from_radars_and_from_a_robot():
    state = jf.Gaussian([3, 4, 3], 0)
    radars = jf.transform(jf.range_bearing([1, 2], [[0, 0], [4, 4]]), state)
    close(radars.mean, [5, np.arctan2(4, 3), 1, np.pi])
    close(radars.cov, np.diag([1, 2, 1, 2]))
    close(jf.transform(jf.range_bearing(1, [3, 3], heading=2), state).mean, [1, 1.5 * np.pi - 3])


def test_marks_in_a_ready_made_model_are_learned():
    def model(noise, cov):
        prior = jf.Gaussian([-50, 20, 0, -1], 1)
        return jf.StateSpaceModel(prior, jf.constant_velocity(noise, dt=1), jf.range_bearing(cov))

    _, ys = jf.simulate(model(1e-3, [0.25, 1e-4]), jax.random.key(0), 1000)
    assert abs(ys[:, 1]).max() <= np.pi < abs(np.diff(ys[:, 1])).max()
    truth = np.array([1e-3, 0.25, 1e-4])
    for factors in itertools.product([1e-4, 1e4], repeat=3):
        start = truth * factors
        fit = jf.fit(model(jf.Positive(start[0]), jf.Positive(start[1:])), ys)
        assert fit.converged, factors
        close(fit.model.transition.diffusion / truth[0], 1, 0.15)
        close(fit.model.observation.cov / truth[1:], [1, 1], 0.06)
