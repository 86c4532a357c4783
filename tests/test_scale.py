"""The routes for long series, large states and many sensors give the answers of the usual one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfilter as jf
from tests.helpers import NAN, close, covariance, dense_model, stable, with_gaps

pytestmark = pytest.mark.quick_compilation


def same(first, second, tolerance=1e-8):
    jax.tree.map(lambda a, b: close(a, b, tolerance), first, second)


def gradient(model, ys, **options):
    def total(model, ys):
        return jf.log_likelihood(model, ys, **options).sum()

    return jax.grad(total, (0, 1))(model, ys)


def test_parallel_with_gaps_changing_matrices_and_a_diffuse_start():
    random = np.random.default_rng(0)
    model = jf.StateSpaceModel(
        jf.Diffuse(2),
        jf.Linear(jf.PerStep(random.normal(size=(23, 2, 2))), covariance(random, 2, 1), [1, 2]),
        jf.Linear(
            random.normal(size=(3, 2)), jf.PerStep(covariance(random, 3, 2, (23,))), [1, 2, 3]
        ),
    )
    ys = with_gaps(random, (2, 23, 3), 0.4)
    ys[1, :9] = NAN
    same(jf.smooth(model, ys, parallel=True), jf.smooth(model, ys))
    same(gradient(model, ys, parallel=True), gradient(model, ys))


def test_the_iterated_smoother_finds_the_most_probable_path(default_promotions):
    """A heading that turns through π twice, seen through its sine and as an angle."""
    turn = jf.Nonlinear(lambda x: x + 0.5 + jnp.sin(x) / 9, 0.01, angles=[0])
    compass = jf.Nonlinear(lambda x: jnp.r_[x, jnp.sin(x)], [0.1, 0.01], angles=[0])
    model = jf.StateSpaceModel(jf.Gaussian([3], 0.1), turn, compass)
    noise = np.random.default_rng(0).normal(size=(20, 2)) * [0.3, 0.1]
    headings = 3 + 0.5 * np.arange(20)
    ys = np.c_[wrapped(headings), np.sin(headings)] + noise
    ys[7] = NAN

    def cost(path):
        moves = wrapped(path[1:] - turn.function(path[:-1]))
        errors = jnp.c_[
            wrapped(np.nan_to_num(ys[:, 0]) - path), np.nan_to_num(ys[:, 1]) - jnp.sin(path)
        ]
        seen = (~np.isnan(ys) * errors**2 / np.array([0.1, 0.01])).sum()
        return wrapped(path[0] - 3) ** 2 / 0.1 + (moves**2).sum() / 0.01 + seen

    path = jf.smooth(model, ys, parallel=True).mean[:, 0]
    assert abs(path).max() <= np.pi
    close(jax.grad(cost)(path), np.zeros(20), 1e-4)


def wrapped(angle):
    return (angle + np.pi) % (2 * np.pi) - np.pi


@pytest.mark.parametrize("rank", [20, 2], ids=["by products", "singular"])
def test_large_states(rank):
    random = np.random.default_rng(0)
    cov = covariance(random, 20, rank)
    arrays = (
        np.zeros(20),
        cov,
        stable(random, 20),
        cov,
        random.normal(size=(17, 20)),
        covariance(random, 17),
    )
    model = jf.StateSpaceModel(
        jf.Gaussian(*arrays[:2]), jf.Linear(*arrays[2:4]), jf.Linear(*arrays[4:])
    )
    ys = with_gaps(random, (6, 17))
    mean, cov, found = *arrays[:2], jf.filter(model, ys)
    for t, y in enumerate(ys):
        seen = ~np.isnan(y)
        H, R = arrays[4][seen], arrays[5][np.ix_(seen, seen)]
        gain = np.linalg.solve(H @ cov @ H.T + R, H @ cov).T
        mean, cov = mean + gain @ (y[seen] - H @ mean), cov - gain @ H @ cov
        same((found.mean[t], found.cov[t]), (mean, cov))
        mean, cov = arrays[2] @ mean, arrays[2] @ cov @ arrays[2].T + arrays[3]


@pytest.mark.parametrize("least", [0.5, 1e-12, 0], ids=["noisy", "one precise", "one exact"])
def test_many_sensors_equal_their_matrix(least):
    """One step has no reading, one has a single one, and no sensor sees the second state."""
    random = np.random.default_rng(0)
    variances, matrix = np.r_[least, 1 + random.random(39)], random.normal(size=(40, 2)) * [1, 0]

    def model(cov):
        sensors = jf.Linear(matrix, cov, offset=np.arange(40) / 40)
        return jf.StateSpaceModel(jf.Diffuse(2), jf.Linear([[1, 1], [0, 1]], [1, 0.1]), sensors)

    ys = with_gaps(random, (9, 40))
    ys[0], ys[4, 1:] = NAN, NAN
    found, expected = (jf.smooth(model(x), ys) for x in (variances, np.diag(variances)))
    for field in "mean cov log_likelihood innovation innovation_cov normalised_innovation".split():  # noqa: SIM905
        close(getattr(found, field), getattr(expected, field), 1e-8, field)
    found, expected = (
        jax.tree.leaves(gradient(model(x), ys)) for x in (variances, np.diag(variances))
    )
    same(found, [np.diag(x) if x.shape == (40, 40) else x for x in expected])


def test_the_memory_for_many_sensors_is_linear_in_them():
    model = jf.StateSpaceModel(
        jf.Gaussian([0, 0], 1), jf.Linear(np.eye(2), 1), jf.Linear(np.ones((300, 2)), 1)
    )
    found = jf.filter(model, np.ones((50, 300)))
    assert sum(x.size for x in jax.tree.leaves(found)) < 2 * 50 * 300


def test_chunks_equal_one_pass():
    """The first chunk ends while the state is still diffuse."""
    random = np.random.default_rng(0)
    model = jf.StateSpaceModel(
        jf.Diffuse(2), jf.constant_velocity(1, axes=1), jf.Linear([[1, 0]], 1, control=[[2]])
    )
    ys, inputs, times = (
        with_gaps(random, (2, 9, 1), 0.1),
        random.normal(size=9),
        random.random(9).cumsum(),
    )
    ys[1, :2] = NAN
    whole, belief, parts = jf.filter(model, ys, inputs, times, covariances="diagonal"), None, []
    for start in 0, 3, 6:
        rows, stamps = np.s_[start : start + 3], times[max(start - 1, 0) : start + 3]
        belief, part = jf.filter_chunk(model, belief, ys[:, rows], inputs[rows], stamps)
        same((part.mean, part.std), (whole.mean[:, rows], whole.std[:, rows]))
        parts.append(part.log_likelihood)
    close(sum(parts), whole.log_likelihood)
    assert whole.cov is None


def test_a_result_too_large_for_memory_is_refused():
    model = dense_model(np.random.default_rng(0))
    ys = jax.ShapeDtypeStruct((10**6, 10**6, 2), float)
    with pytest.raises(ValueError, match=r"would take 72,0\d\d\.\d GB.*log_likelihood"):
        jax.jit(lambda ys: jf.filter(model, ys).cov).lower(ys)


def test_a_long_trend_with_no_noise_does_not_drift(float32):
    steps = np.arange(50_000)
    y = steps / 100 + np.random.default_rng(0).normal(size=len(steps))
    trend = jf.StateSpaceModel(
        jf.Diffuse(2), jf.Linear([[1, 1], [0, 1]], 0), jf.Linear([[1, 0]], 1)
    )
    found, line = jf.smooth(trend, y), np.polyval(np.polyfit(steps, y, 1), steps)
    assert (abs(found.mean[:, 0] - line) < found.std[:, 0] / 4).all()


def test_padding():
    close(jf.pad([[[1, 2]], [], np.ones((2, 2))])[:, -1], [[NAN, NAN], [NAN, NAN], [1, 1]])
