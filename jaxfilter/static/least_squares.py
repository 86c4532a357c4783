"""Weighted least squares, all at once or a row at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxfilter.core.arrays import as_float_array, check_shape, is_traced, product
from jaxfilter.core.rounding import COARSEST_SPACING, epsilon
from jaxfilter.core.status import Status, first_of, flag, reported, spoil
from jaxfilter.inference.assembly import common_type
from jaxfilter.inference.data import Data
from jaxfilter.inference.methods import read_rule
from jaxfilter.inference.outcome import load, solve
from jaxfilter.inference.results import Moments
from jaxfilter.models.linear import Linear
from jaxfilter.models.parameters import PerStep
from jaxfilter.models.priors import Diffuse, Gaussian
from jaxfilter.models.state_space import StateSpaceModel
from jaxfilter.static.estimate import Estimate
from jaxfilter.static.rows import read_numbers, read_weights, weight_faults
from jaxfilter.static.whitening import solve_rows, whitener

_WORDING = {
    Status.INFINITE_DATA: "y holds an infinite value. Mark a missing value with NaN.",
    Status.NONFINITE_OBSERVATION: "design or cov is not finite. Only y may have gaps.",
    Status.INDEFINITE_OBSERVATION: "cov holds a negative variance.",
    Status.SINGULAR: (
        "cov must be symmetric and positive definite. For measurements that have no noise, use "
        "recursive_least_squares."
    ),
    Status.NO_DATA: "The fit leaves no residual from which to learn the noise. Pass cov.",
    Status.OVERFLOW: "A variance overflowed: the rows hardly measure one of the unknowns.",
}


class Recursive(Moments):
    """The estimate after each row. A variance is infinite until the rows determine it.

    Attributes:
        innovation: Each value less its prediction from the rows before it.
    """

    innovation: Float[Array, " rows"]
    status: Int[Array, ""]


def least_squares(design: Any, y: Any, cov: Any = None, *, weights: Any = None) -> Estimate:
    """The x that best explains y = design·x + noise. NaN in `y` is a missing value.

    Args:
        design: [rows, n], or [rows] for one unknown.
        y: [rows].
        cov: Of the noise: a matrix, a vector (its diagonal) or a number. If it is not given,
            the residuals estimate its scale.
        weights: In place of `cov`: each row's precision, up to that unknown scale.

    Examples:
        >>> import jaxfilter as jf
        >>> found = jf.least_squares([1, 1], [0, 4], cov=[1, 3])
        >>> print(f"{found.mean[0]:.2f} {found.cov[0, 0]:.2f}")
        1.00 0.75
    """
    design, y = _read(design, y)
    if cov is not None and weights is not None:
        raise ValueError("Give either cov or weights, which are its inverse up to a scale.")
    cov = None if cov is None else as_float_array(cov, "cov")
    return _reported(*_least_squares(design, y, cov, read_weights(weights, len(y))))


def recursive_least_squares(
    design: Any, y: Any, cov: Any = 1, *, prior: Gaussian | None = None, forgetting: Any = 1
) -> Recursive:
    """`least_squares` after each row, by the Kalman filter of a state that stands still.

    Args:
        design: As for `least_squares`, and so is `y`.
        cov: The variance of the noise: a number, or one for each row.
        prior: What is known before the first row. By default nothing is.
        forgetting: The factor by which each row shrinks the weight of all before it.

    Examples:
        >>> import jaxfilter as jf
        >>> found = jf.recursive_least_squares([1, 1, 1], [3, 5, 10])
        >>> print(*map("{:.2f}".format, found.mean[:, 0]))
        3.00 4.00 6.00
    """
    design, y = _read(design, y)
    if not is_traced(forgetting) and not 0 < forgetting <= 1:
        raise ValueError(f"forgetting must lie above 0 and up to 1, but is {forgetting}.")
    arrays = as_float_array(cov, "cov"), as_float_array(forgetting, "forgetting")
    return _reported(*_recursive(design, y, *arrays, prior))


def _read(design: Any, y: Any) -> tuple[Array, Array]:
    design, y = read_numbers(design, "design"), read_numbers(y, "y")
    check_shape("y", y.shape, ("rows",), ("rows", 1), reason=". For several, use jax.vmap")
    check_shape("design", design.shape, (len(y), "unknowns"), (len(y),))
    if not design.size:
        raise ValueError(f"design is empty: its shape is {design.shape}.")
    return design[:, None] if design.ndim < 2 else design, y[:, 0] if y.ndim > 1 else y


def _reported(result: Any, weakest: Int[Array, ""]) -> Any:
    if is_traced(result) or not result.status:
        return result
    redundant = (
        f"The design does not determine the unknowns: in the rows that were observed, its column "
        f"{weakest} is zero, or a combination of the earlier ones to within rounding."
    )
    return reported(result, result.status, wording=_WORDING | {Status.UNIDENTIFIABLE: redundant})


@jax.jit
def _least_squares(
    design: Array, y: Array, cov: Array | None, weights: Array | None
) -> tuple[Estimate, Array]:
    dtype, count = common_type((design, y, cov, weights)), len(y)
    observed, status, known = ~jnp.isnan(y), jnp.int32(0), cov is not None
    if weights is not None:
        observed, status = observed & (weights > 0), weight_faults(weights)
        cov = 1 / jnp.where(weights > 0, weights, 1)
    cov = jnp.asarray(1 if cov is None else cov, dtype)
    check_shape("cov", cov.shape, (count, count), (count,), ())
    whiten = whitener(cov[None] if cov.ndim else cov[None, None], observed[None])
    table = whiten(jnp.column_stack([design, y]).astype(dtype)[None])
    found = solve_rows(table[:, :-1], table[:, -1])

    spare = observed.sum() - design.shape[1]
    squares = jnp.square(table[:, -1] - product(table[:, :-1], found.mean)).sum()
    status = first_of(
        status,
        flag(Status.INFINITE_DATA, jnp.isinf(y).any()),
        flag(Status.NONFINITE_OBSERVATION, (observed[:, None] & ~jnp.isfinite(design)).any()),
        flag(Status.SINGULAR, ~whiten.sound),
        flag(Status.UNIDENTIFIABLE, ~found.determined | (spare < 0)),
        flag(Status.NO_DATA, (spare == 0) & (not known)),
    )
    cov = found.cov if known else found.cov * (squares / spare)
    coarse = known & (epsilon(table) * abs(table[:, -1]).max() > COARSEST_SPACING)
    mean, cov = spoil(found.mean, status), spoil(cov, status)
    return Estimate(mean, cov, first_of(status, flag(Status.LOW_PRECISION, coarse))), found.weakest


@jax.jit
def _recursive(
    design: Array, y: Array, cov: Array, forgetting: Array, prior: Gaussian | None
) -> tuple[Recursive, Array]:
    check_shape("cov", cov.shape, y.shape, ())
    size, design = design.shape[1], jnp.where(jnp.isnan(y)[:, None], 0, design)
    rows = Linear(PerStep(design[:, None]), PerStep(cov) if cov.ndim else cov)
    still = Linear(jnp.eye(size, dtype=design.dtype), 0)
    problem = load(StateSpaceModel(prior or Diffuse(size), still, rows), Data(y), read_rule(None))
    system = problem.system
    forgetting = forgetting.astype(system.rows.y.dtype).reshape(1, 1)
    fading = system.rows._replace(transition=system.rows.stages[0]._replace(forgetting=forgetting))
    found = solve(
        problem._replace(system=system._replace(rows=fading)), ["mean", "cov", "innovation"]
    )

    batch = solve_rows(design.astype(forgetting.dtype), jnp.zeros(len(y), forgetting.dtype))
    redundant = flag(Status.UNIDENTIFIABLE, ~batch.determined & (prior is None))
    status = first_of(found["status"] & ~Status.LOW_PRECISION.value, redundant, found["status"])
    return Recursive(found["mean"], found["cov"], found["innovation"][:, 0], status), batch.weakest
