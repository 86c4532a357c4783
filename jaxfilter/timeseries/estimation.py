"""Fit a specification: check the series, start from least squares, and run the shared search."""

import dataclasses
import warnings
from typing import TYPE_CHECKING, Any, cast

import jax
import numpy as np

from jaxfilter.learning.coordinates import Coordinates
from jaxfilter.learning.descents import QuasiNewton
from jaxfilter.learning.jobs import Fits
from jaxfilter.learning.loop import Stop, iterate
from jaxfilter.learning.marks import Free, Mark
from jaxfilter.learning.results import Fit
from jaxfilter.learning.search import Search, read_limits
from jaxfilter.timeseries.forecasting import in_float64, regressors_of
from jaxfilter.timeseries.observed import INFINITE, Observed, regressor_name
from jaxfilter.timeseries.regression import Coefficients, LeastSquares, least_squares
from jaxfilter.timeseries.results import SeriesFit

if TYPE_CHECKING:
    from jaxfilter.timeseries.specification import Specification

MAX_STEPS, TOL = 500, 1e-8
_TYPICAL_EVALUATIONS = 200


@in_float64
def estimate(
    spec: "Specification",
    observed: Observed,
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    progress: bool = True,
) -> SeriesFit:
    y, regressors = observed.y.reshape(-1, observed.steps), regressors_of(spec, observed)
    limits, counts = read_limits(tol, max_steps), (~np.isnan(y)).sum(1)
    faults = _data_faults(spec, y, counts, observed.exog.shape[-1])
    _raise_if_all(faults, len(y))
    y = _without(y, faults)
    rough = least_squares(y, regressors, spec.differencing, spec.absorbed(observed.steps))
    faults = _design_faults(observed, rough) | faults
    _raise_if_all(faults, len(y))
    if faults:
        first = min(faults)
        message = f"{faults[first]} In all, {len(faults)} series failed; this is [{first}]."
        warnings.warn(message, RuntimeWarning, stacklevel=6)

    # What least squares explains would only cost the search digits.
    y = spec.without_level(_without(y, faults) - np.vecdot(regressors, rough.coefficients[:, None]))
    marked, starts = _begin(spec, rough)
    route = spec.route(np.isnan(_between_ends(y)), _TYPICAL_EVALUATIONS)
    search = Search(QuasiNewton(), *limits, balances="sigma2" not in marked)
    objective = route.objective(marked, y, regressors)
    jobs = Fits(objective, starts, search, True, own_marks=True)
    found = jax.device_get(jobs.conclude(*iterate(jobs, progress)))

    found = dataclasses.replace(
        _with_regression(found, marked, rough, regressors.shape[-1] - observed.exog.shape[-1]),
        observations=cast(Any, np.maximum(counts - spec.diffuse_count, 0)),
        _history=found._history[:, : found.steps.max() + 1].copy(),
    )
    found = found if observed.y.ndim == 2 else found[0]
    return SeriesFit(**vars(found), spec=spec, observed=observed)


def _data_faults(
    spec: "Specification", y: np.ndarray, counts: np.ndarray, regressors: int
) -> dict[int, str]:
    least = spec.least_observations(regressors)
    model = f"{spec!r}{f' with {regressors} regressors' * (regressors > 0)}"
    short = {
        int(i): f"Too few observations: y has {counts[i]}, but {model} needs at least {least}."
        for i in np.flatnonzero(counts < least)
    }
    return short | {int(i): f"y {INFINITE}" for i in np.flatnonzero(np.isinf(y).any(1))}


def _design_faults(observed: Observed, rough: LeastSquares) -> dict[int, str]:
    trends = rough.basis.shape[-1] - observed.exog.shape[-1]
    return {
        i: f"The regressors are collinear: {regressor_name(observed, column - trends)} of exog is "
        "a combination of the earlier ones, the trend and what the model's level or seasons absorb."
        if column >= trends
        else "The trend cannot be told from the data that were observed."
        for i, column in enumerate(rough.redundant.tolist())
        if column >= 0
    }


def _raise_if_all(faults: dict[int, str], count: int) -> None:
    if len(faults) == count:
        raise ValueError(faults[0])


def _without(y: np.ndarray, faults: dict[int, str]) -> np.ndarray:
    return np.where(np.isin(np.arange(len(y)), [*faults])[:, None], np.nan, y)


def _between_ends(y: np.ndarray) -> np.ndarray:
    """With zeros for the padding at either end."""
    seen = ~np.isnan(y)
    return np.where((seen.cumsum(1) > 0) & (seen[:, ::-1].cumsum(1)[:, ::-1] > 0), y, 0)


def _begin(spec: "Specification", rough: LeastSquares) -> tuple[dict, np.ndarray]:
    """Each series' marks, with empty arrays for empty ones, and its starts."""
    marks: dict[str, Mark] = spec.marks() | {"exog": Coefficients(rough.basis[0])}
    names, count = sorted(name for name in marks if marks[name].value.size), len(rough.basis)
    coordinates = Coordinates([marks[name] for name in names])
    starts = [
        coordinates.join(
            [np.broadcast_to(guess.get(x, 0.0), (count, marks[x].value.size)).T for x in names]
        )
        for guess in spec.guesses(rough)
    ]
    marks = jax.tree.map(lambda x: np.broadcast_to(x, (count, *x.shape)), marks)
    marks["exog"] = Coefficients(rough.basis)
    marked = {name: mark if name in names else mark.value for name, mark in marks.items()}
    return marked, np.stack(starts).transpose(2, 0, 1)


def _with_regression(found: Fit, marked: dict, rough: LeastSquares, trends: int) -> Fit:
    """Name the marks, add the least squares back, and part the trend from the regressors."""
    names = sorted(name for name in marked if isinstance(marked[name], Mark))
    marks, errors, caveats = (
        dict(zip(names, column, strict=True))
        for column in (found.marked, found._errors, found._caveats)
    )
    empty = rough.coefficients[:, :0]
    if "exog" in marks:
        total, error, caveat = (x.pop("exog") for x in (marks, errors, caveats))
        for name, part in ("trend", np.s_[:, :trends]), ("exog", np.s_[:, trends:]):
            if (value := (rough.coefficients + total.value)[part]).size:
                marks[name], errors[name], caveats[name] = Free(value), error[part], caveat[part]
    for_failed = np.where(found.stop == Stop.FAILED, np.nan, 1)
    marks = jax.tree.map(lambda x: (np.asarray(x).T * for_failed).T, marks)
    order = sorted(marks)
    return dataclasses.replace(
        found,
        marked=dict.fromkeys([*marked, "trend"], empty) | marks,
        _errors=[errors[name] for name in order],
        _caveats=[caveats[name] for name in order],
    )
