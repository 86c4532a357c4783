"""Weighted least squares, all at once or a row at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfilter.core.arrays import (
    as_float_array,
    as_host_floats,
    as_real_array,
    check_shape,
    is_traced,
    product,
)
from jaxfilter.core.labels import (
    check_order,
    follow,
    follow_square,
    labels_of,
    names_of,
    with_names,
)
from jaxfilter.core.rounding import COARSEST_SPACING, epsilon, reciprocal, root
from jaxfilter.core.status import Status, first_of, flag, reported, spoil
from jaxfilter.inference.assembly import common_type
from jaxfilter.inference.data import Data
from jaxfilter.inference.outcome import load, solve
from jaxfilter.inference.results import Moments
from jaxfilter.kalman.methods import read_rule
from jaxfilter.kernel import modes
from jaxfilter.models.linear import Linear
from jaxfilter.models.parameters import PerStep
from jaxfilter.models.priors import Diffuse, Gaussian
from jaxfilter.models.state_space import StateSpaceModel
from jaxfilter.static.estimate import Estimate
from jaxfilter.static.rows import in_range, read_numbers, read_weights, relative_weights
from jaxfilter.static.whitening import HARMLESS, imprecise, rounding_error, solve_rows, whitener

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


class _Solved(NamedTuple):
    """`rounding` is the result's `rounding_error`, and `coarse` the fault of the data's type."""

    result: Any
    weakest: Int[Array, ""]
    rounding: Float[Array, ""]
    coarse: Int[Array, ""]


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
    if cov is not None and weights is not None:
        raise ValueError("Give either cov or weights, which are its inverse up to a scale.")
    found = _solved(_least_squares, _read(design, y, cov=cov, weights=in_range(weights)))
    return with_names(found, names_of(design, axis=1))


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
    if not is_traced(forgetting) and not 0 < forgetting <= 1:
        raise ValueError(f"forgetting must lie above 0 and up to 1, but is {forgetting}.")
    if is_traced(forgetting) or forgetting < 1:
        check_order(design if labels_of(y) is None else y, "the data")
    design = follow(design, getattr(prior, "names", None), "design", "the prior", axis=1)
    arrays = _read(design, y, cov=cov, forgetting=forgetting)
    return _solved(_recursive, arrays, prior)


def _read(design: Any, y: Any, **others: Any) -> dict[str, Any]:
    """With all the digits that they came with, and the rows in the order of `y`."""
    source, rows = ("design", labels_of(design)) if labels_of(y) is None else ("y", labels_of(y))
    design = follow(design, rows, "design", source)
    others = {name: follow_square(x, rows, name, source) for name, x in others.items()}
    design, y = as_real_array(design, "design"), as_real_array(y, "y")
    check_shape("y", y.shape, ("rows",), ("rows", 1), reason=". For several, use jax.vmap")
    check_shape("design", design.shape, (len(y), "unknowns"), (len(y),))
    if not design.size:
        raise ValueError(f"design is empty: its shape is {design.shape}.")
    return {"design": design, "y": y} | {name: x for name, x in others.items() if x is not None}


def _solved(solve: Callable[..., _Solved], given: dict[str, Any], *prior: Gaussian | None) -> Any:
    """Outside transformations, float64 takes over where float32 has too few digits."""
    arrays = {}
    for name, value in given.items():
        arrays[name] = (read_numbers if name in ("design", "y") else as_float_array)(value, name)
    found = solve(*prior, **arrays)
    if is_traced(result := found.result):
        return result
    if result.mean.dtype == np.float32 and float(found.rounding) > HARMLESS:
        with jax.enable_x64(True):
            wide = {name: as_host_floats(value, name) for name, value in given.items()}
            result = _narrowed(solve(*prior, **wide).result, found.coarse)
    if not int(result.status):
        return result
    redundant = (
        f"The design does not determine the unknowns: in the rows that were observed, its column "
        f"{found.weakest} is zero, or a combination of the earlier ones to within rounding."
    )
    return reported(result, result.status, wording=_WORDING | {Status.UNIDENTIFIABLE: redundant})


@modes.jit
def _narrowed(result: Any, coarse: Int[Array, ""]) -> Any:
    result = jax.tree.map(lambda x: x.astype("float32") if x.dtype == "float64" else x, result)
    return eqx.tree_at(lambda x: x.status, result, first_of(result.status, coarse))


def _coarse(ys: Float[Array, " rows"]) -> Int[Array, ""]:
    """For data in units of their noise."""
    return flag(Status.LOW_PRECISION, epsilon(ys) * abs(ys).max() > COARSEST_SPACING)


@modes.jit
def _least_squares(
    design: Array, y: Array, cov: Array | None = None, weights: Array | None = None
) -> _Solved:
    dtype, count = common_type((design, y, cov, weights)), len(y)
    design, y = design.reshape(count, -1), y.ravel()
    observed, status, known = ~jnp.isnan(y), jnp.int32(0), cov is not None
    if (weights := read_weights(weights, count)) is not None:
        weights, _, status = relative_weights(weights)
        observed, cov = observed & (weights > 0), 1 / jnp.where(weights > 0, weights, 1)
    cov = jnp.asarray(1 if cov is None else cov, dtype)
    check_shape("cov", cov.shape, (count, count), (count,), ())
    whiten = whitener(cov[None] if cov.ndim else cov[None, None], observed[None])
    table = whiten(jnp.column_stack([design, y]).astype(dtype)[None])
    found = solve_rows(table[:, :-1], table[:, -1])

    spare = observed.sum(dtype=jnp.int32) - design.shape[1]
    residuals = table[:, -1] - product(table[:, :-1], found.mean)
    status = first_of(
        status,
        flag(Status.INFINITE_DATA, jnp.isinf(y).any()),
        flag(Status.NONFINITE_OBSERVATION, (observed[:, None] & ~jnp.isfinite(design)).any()),
        flag(Status.SINGULAR, ~whiten.sound),
        flag(Status.UNIDENTIFIABLE, ~found.determined | (spare < 0)),
        flag(Status.NO_DATA, (spare == 0) & (not known)),
    )
    cov = found.cov if known else found.cov * (jnp.square(residuals).sum() / spare)
    mean, cov = spoil(found.mean, status), spoil(cov, status)
    rounding = rounding_error(table[:, :-1], residuals, mean, found.cov)
    coarse = _coarse(table[:, -1]) if known else jnp.int32(0)
    status = first_of(status, coarse, imprecise(rounding))
    result = Estimate(mean, cov, status, spare * (not known))
    return _Solved(result, found.weakest, rounding, coarse)


@modes.jit
def _recursive(
    prior: Gaussian | None, design: Array, y: Array, cov: Array, forgetting: Array
) -> _Solved:
    design, y = design.reshape(len(y), -1), y.ravel()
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

    design, y, cov = (x.astype(forgetting.dtype) for x in (design, jnp.nan_to_num(y), cov))
    batch = solve_rows(design, jnp.zeros_like(y))
    redundant = flag(Status.UNIDENTIFIABLE, ~batch.determined & (prior is None))
    fault = first_of(found["status"] & ~Status.LOW_PRECISION.value, redundant)

    # The last estimate stands for all, since the first few are ill-conditioned in any data.
    mean, last_cov = spoil(found["mean"][-1], fault), found["cov"][-1]
    ages, scales = jnp.arange(len(y), dtype=y.dtype)[::-1], root(reciprocal(cov))
    coarse, scales = _coarse(y * scales), scales * jnp.exp(jnp.log(forgetting[0]) * ages / 2)
    design, residuals = design * scales[:, None], (y - product(design, mean)) * scales
    # The filter's errors pile up, and one step of Newton's method measures them.
    drift = product(last_cov, product(residuals, design)) if prior is None else 0
    rounding = rounding_error(design, residuals, mean, last_cov, drift)
    status = first_of(fault, found["status"], imprecise(rounding))
    result = Recursive(found["mean"], found["cov"], found["innovation"][:, 0], status)
    return _Solved(result, batch.weakest, rounding, coarse)
