"""PCA against NumPy's singular values, R's figures and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import jaxfilter as jf
from tests.helpers import NAN, close, needs_shared_data, shared_table

pytestmark = pytest.mark.quick_compilation
RANK_ONE = np.outer([1, 2, 4, 5], [1, 2, 3])


def table(rows, columns, decay=0.5):
    random = np.random.default_rng(0)
    size = min(rows, columns)
    turn = np.linalg.qr(random.normal(size=(columns, size)))[0].T
    return random.normal(size=(rows, size)) * decay ** np.arange(size) @ turn


def by_svd(x, count, centre=True):
    x = np.asarray(x, float)
    _, values, components = np.linalg.svd(x - centre * x.mean(0), full_matrices=False)
    largest = np.take_along_axis(components, abs(components).argmax(1, keepdims=True), 1)
    return values**2 / (len(x) - 1), (components * np.sign(largest))[:count]


def check(found, x, tolerance, centre=True):
    count = len(found.components)
    variances, components = by_svd(x, count, centre)
    close(found.explained_variance / variances[:count], np.ones(count), tolerance)
    close(found.components, components, tolerance)
    close(found.residual_variance / variances[0], variances[count:].sum() / variances[0], tolerance)


@needs_shared_data
def test_us_arrests_as_in_r(float32):
    arrests = shared_table("usarrests")
    found = jf.pca(arrests, standardise=True)
    close(found.explained_variance**0.5, [1.5748783, 0.9948694, 0.5971291, 0.4164494], 2e-6)
    close(found.explained_variance_ratio, [0.6200604, 0.2474413, 0.0891408, 0.04335752], 2e-6)
    loadings = [
        [0.5358995, 0.5831836, 0.2781909, 0.5434321],
        [-0.4181809, -0.1879856, 0.8728062, 0.1673186],
        [-0.3412327, -0.2681484, -0.3780158, 0.8177779],
        [-0.6492278, 0.74340748, -0.13387773, -0.08902432],
    ]
    close(found.components, loadings, 5e-6)
    close(found.reconstruct(arrests), arrests, 2e-5)
    close(jf.pca(arrests).explained_variance ** 0.5, [83.7324, 14.212402, 6.489426, 2.48279], 1e-5)
    with pytest.raises(ValueError, match=r"real numbers.*Alabama"):
        jf.pca(arrests.reset_index())


@pytest.mark.parametrize("solver", ["tall", "wide", "randomised"])
def test_null_directions_and_signs(solver, float32):
    for x in RANK_ONE, -RANK_ONE:
        found = jf.pca(x, 3, whiten=True, solver=solver)
        close(found.explained_variance, [46.666667, 0, 0], 1e-6)
        close(found.components[0], np.array([1, 2, 3]) / 14**0.5, 1e-6)
        close(found.components @ found.components.T, np.eye(3), 1e-6)
        close(np.std(found.transform(x), 0, ddof=1), [1, 0, 0], 1e-6)
        close(found.reconstruct(x), x, 1e-5)


@pytest.mark.parametrize(
    ("rows", "columns", "decay", "count"),
    [(300, 9, 0.01, 3), (9, 300, 0.01, 3), (300, 280, 0.5, 1), (9000, 64, 0.01, 3)],
    ids=["tall", "wide", "randomised", "in blocks"],
)
def test_every_shape_far_from_zero_in_float32(rows, columns, decay, count, float32):
    x = 1e7 + table(rows, columns, decay)
    found = jf.pca(x, count)
    check(found, x, 2e-3)
    variances, components = by_svd(x, len(found.components))
    close(found.transform(x), (x - x.mean(0)) @ components.T, 1e-4)
    close(found.squared_error(x).sum() / (len(x) - 1), variances[len(components) :].sum(), 1e-4)


def test_blocks_of_an_array_that_is_already_float32(float32):
    x = jnp.asarray(1e4 + table(45_000, 64, 0.9))
    check(jf.pca(x, 3), x, 1e-4)


def test_mixed_units_keep_their_small_variances(float32):
    x = table(300, 9, 0.8) * np.logspace(-4, 4, 9)[[4, 0, 8, 2, 6, 1, 7, 3, 5]]
    check(jf.pca(x), x, 1e-3)
    for x in table(300, 9, 1), table(9, 300, 1):
        x[:, 2] *= 1e7
        found, variances = jf.pca(x, 3), by_svd(x, 3)[0]
        close(
            np.r_[found.explained_variance, found.residual_variance]
            / np.r_[variances[:3], variances[3:].sum()],
            np.ones(4),
            1e-3,
        )


def test_iteration_gives_way_where_the_spectrum_is_flat():
    x = table(300, 280, decay=1)
    check(jf.pca(x, 1), x, 1e-9)


def test_chunks_of_any_length_equal_one_pass(float32):
    x = 1e5 + table(9000, 64, 0.2) + np.linspace(0, 5, 9000)[:, None]
    check(jf.pca(iter(np.split(x, [1, 1, 700, 4000, 8999])), 6), x, 2e-3)


def test_a_share_of_the_variance_and_the_origin():
    x = 1 + table(300, 9)
    variances = by_svd(x, 9, centre=False)[0]
    shares = variances.cumsum() / variances.sum()
    for count, share in (1, shares[0] / 2), (3, shares[2] - 1e-9), (4, shares[2] + 1e-9), (9, 1.0):
        found = jf.pca(x, share, centre=False)
        assert len(found.components) == found.count == count
        check(found, x, 1e-9, centre=False)
    padded = jax.jit(jax.vmap(lambda x: jf.pca(x, shares[2] - 1e-9, centre=False)))(x[None])
    assert padded.count == 3 and not padded.components[0, 3:].any()


def test_the_gradient_where_discarded_variances_tie():
    def first(change):
        root = jnp.linalg.cholesky(
            np.diag([9.0, 2, 2]) + change * (np.eye(3)[[1, 0, 2]] * [1, 1, 0])
        )
        return jf.pca(jnp.vstack([root.T, -root.T]), 1).components[0, 1]

    close(jax.grad(first)(0.0), 1 / 7)


@pytest.mark.parametrize("shape", [(12, 4), (4, 12)], ids=str)
def test_gradients_equal_finite_differences(shape):
    @jax.jit
    def loss(x):
        found = jf.pca(x, 2, standardise=shape[0] > 4, whiten=True)
        parts = found.transform(x + 1), found.mean, found.residual_variance, found.reconstruct(x)
        return sum(jnp.sin(part).sum() for part in parts)

    x, move = table(*shape, 0.8), np.random.default_rng(1).normal(size=shape)
    slope = (loss(x + 1e-6 * move) - loss(x - 1e-6 * move)) / 2e-6
    close((jax.grad(loss)(x) * move).sum(), slope, 1e-6)


@pytest.mark.parametrize(
    ("x", "count", "message"),
    [
        (RANK_ONE, 4, "4 rows and 3 columns, which allow at most 3"),
        (iter([RANK_ONE]), 4, "at most 3"),
        (np.where(RANK_ONE == 8, NAN, RANK_ONE), 3, "NaN.*probabilistic_pca"),
        (RANK_ONE[:1], 1, "one row"),
        (RANK_ONE, 2.0, "an integer or a share"),
        ([], 1, "empty"),
        (iter([RANK_ONE, RANK_ONE.T]), 1, r"chunk of x has shape \(3, 4\)"),
    ],
)
def test_errors(x, count, message, float32):
    with pytest.raises(ValueError, match=message):
        jf.pca(x, count, whiten=True, solver="tall")


def test_probabilistic_pca_with_and_without_gaps():
    random = np.random.default_rng(0)
    x = (
        5
        + random.normal(size=(200, 2)) @ random.normal(size=(2, 6))
        + random.normal(size=(200, 6)) / 10
    )
    model, (variances, components) = jf.probabilistic_pca(x, 2).model, by_svd(x, 2)
    close(model.components, components)
    close(
        [*model.explained_variance, model.noise], np.r_[variances[:2], variances[2:].mean()] * 0.995
    )

    gappy = np.where(random.random(x.shape) < 0.3, NAN, x)
    gappy[0] = NAN
    fit = jf.probabilistic_pca(gappy, 2)
    assert fit.converged and fit.parameter_count == 18 and (np.diff(fit.history) > -1e-9).all()
    model, filled, total = fit.model, np.array(gappy), 0
    mean, cov = (
        np.asarray(model.mean),
        np.asarray(model.loadings.T @ model.loadings + model.noise * np.eye(6)),
    )
    for row, seen in zip(filled, ~np.isnan(gappy), strict=True):
        given = cov[np.ix_(seen, seen)]
        total += multivariate_normal(mean[seen], given).logpdf(row[seen]) if seen.any() else 0
        row[~seen] = (mean + cov[:, seen] @ np.linalg.solve(given, (row - mean)[seen]))[~seen]
    close(fit.log_likelihood, total)
    close(model.impute(gappy), filled)
    slopes = jax.grad(lambda model: model.log_density(gappy).sum())(model)
    assert (
        max(abs(slopes.mean).max(), abs(slopes.loadings).max(), abs(slopes.noise * model.noise))
        < 0.1
    )

    gappy[:, 1] = NAN
    with pytest.raises(ValueError, match="column of x has no value"):
        jf.probabilistic_pca(gappy, 2)
    with pytest.raises(ValueError, match="at most 5"):
        jf.probabilistic_pca(x, 6)
