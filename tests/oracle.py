"""The right answers, from one dense joint Gaussian in 150-digit arithmetic.

It shares no algebra with the package. At this precision a variance of 1e30 serves as a
diffuse prior, and a finite difference is an exact derivative.
"""

import decimal
import itertools
import math
from decimal import Decimal

import jax
import numpy as np

import jaxfilter as jf

decimal.setcontext(decimal.Context(prec=150))
HUGE, STEP = Decimal("1e30"), Decimal("1e-25")
exact = np.vectorize(lambda x: Decimal(float(x)), otypes=[object])


def answers(model, ys, inputs=None):
    """Every field of the filter's and the smoother's results, for one series."""
    found = _solve(*jax.tree.map(exact, (model, np.asarray(ys), inputs)))
    rounded = {name: np.array(value, float) for name, value in found.items()}
    return {name: np.where(abs(x) > 1e22, np.copysign(np.inf, x), x) for name, x in rounded.items()}


def derivatives(arguments, direction, order=1):
    """The first or second derivative of `answers(*arguments)` along `direction`."""

    def at(sign):
        return _solve(
            *jax.tree.map(lambda x, d: exact(x) + sign * STEP * exact(d), arguments, direction)
        )

    up, down = at(1), at(-1)
    if order == 1:
        return {name: np.array((up[name] - down[name]) / (2 * STEP), float) for name in up}
    middle = at(0)
    return {
        name: np.array((up[name] + down[name] - 2 * middle[name]) / STEP**2, float) for name in up
    }


def joint(model, inputs):
    """The mean and covariance of all states and observations, and where each vector lies."""
    model, inputs = jax.tree.map(exact, (model, inputs))
    mean, cov, states, sensors = _joint(model, len(inputs), inputs)
    return mean.astype(float), cov.astype(float), states, sensors


def _zeros(*shape):
    return np.full(shape, Decimal(0))


def _matrix(cov, size):
    if np.ndim(cov) == 2:
        return (cov + cov.T) / 2
    return _zeros(size, size) + np.diag(_zeros(size) + cov)


def _at_step(linear, t, inputs):
    matrix, cov, offset, control, driving = (
        field.value[t] if isinstance(field, jf.PerStep) else field
        for field in (linear.matrix, linear.cov, linear.offset, linear.control, linear.driving)
    )
    matrix = np.atleast_2d(matrix)
    shift = _zeros(len(matrix)) + (0 if offset is None else offset)
    if control is not None and inputs is not None:
        shift = shift + control @ inputs[t]
    if driving is None:
        return matrix, shift, _matrix(cov, len(matrix))
    return matrix, shift, driving @ _matrix(cov, driving.shape[1]) @ driving.T


def _prior(model, size):
    prior, rest = model.prior, list(range(size))
    mean, cov = _zeros(size), _zeros(size, size)
    if isinstance(prior, jf.Diffuse):
        cov[prior.states, prior.states] = HUGE
        prior, rest = prior.rest, [i for i in rest if i not in prior.states]
    block = np.ix_(rest, rest)
    if isinstance(prior, jf.Gaussian):
        mean[rest], cov[block] = prior.mean, _matrix(prior.cov, len(rest))
    if isinstance(prior, jf.Stationary):
        F, b, Q = _at_step(model.transition, 0, None)
        F, b, Q = F[block], b[rest], Q[block]
        for _ in range(40):
            F, b, Q = F @ F, b + F @ b, Q + F @ Q @ F.T
        mean[rest], cov[block] = b, Q
    return mean, cov


def _joint(model, steps, inputs):
    """The mean and covariance of (x0, y0, x1, y1, ...), and where each vector lies."""
    mean, cov = _prior(model, _at_step(model.observation, 0, inputs)[0].shape[1])
    states, sensors = [slice(0, len(mean))], []

    def append(linear, t):
        nonlocal mean, cov
        matrix, shift, noise = _at_step(linear, t, inputs)
        cross = matrix @ cov[states[-1]]
        mean = np.concatenate([mean, matrix @ mean[states[-1]] + shift])
        cov = np.block([[cov, cross.T], [cross, cross[:, states[-1]] @ matrix.T + noise]])
        return slice(len(mean) - len(matrix), len(mean))

    for t in range(steps):
        if t:
            states.append(append(model.transition, t))
        sensors.append(append(model.observation, t))
    return mean, cov, states, sensors


def _solve(model, ys, inputs=None):
    ys = ys.reshape(len(ys), -1)
    mean, cov, states, sensors = _joint(model, len(ys), inputs)
    rows, total = [], Decimal(0)
    for x, seen, y in zip(states, sensors, ys, strict=True):
        row = {"predicted_mean": mean[x], "predicted_cov": cov[x, x]}
        row |= {"innovation": y - mean[seen], "innovation_cov": cov[seen, seen]}
        for i, value in zip(range(seen.start, seen.stop), y, strict=True):
            if value.is_nan():
                continue
            variance, error = cov[i, i], value - mean[i]
            constant = 1 / HUGE if variance > 1e18 else Decimal(2 * math.pi)
            total -= ((constant * variance).ln() + error**2 / variance) / 2
            gain = cov[i] / variance
            mean, cov = mean + gain * error, cov - np.outer(gain, cov[i])
        rows.append(row | {"mean": mean[x], "cov": cov[x, x]})
    size = states[0].stop
    lag_one = [cov[later, x] for x, later in itertools.pairwise(states)]
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]} | {
        "smoothed_mean": np.stack([mean[x] for x in states]),
        "smoothed_cov": np.stack([cov[x, x] for x in states]),
        "lag_one_cov": np.array(lag_one).reshape(-1, size, size),
        "log_likelihood": total,
    }
