"""One step at a time, for online use or a loop of the user's own."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxfilter import kernel
from jaxfilter.core.angles import wrap
from jaxfilter.core.arrays import (
    as_float_array,
    as_real_array,
    check_shape,
    in_seconds,
    is_traced,
)
from jaxfilter.core.labels import follow
from jaxfilter.core.matrices import Vector
from jaxfilter.core.status import Status, first_of, flag, reported, spoil
from jaxfilter.factors.factor import covariance, differentiate_densely
from jaxfilter.factors.operations import triangularise
from jaxfilter.inference.assembly import (
    check_takes_inputs,
    check_takes_times,
    common_type,
    count_states,
    is_small,
    prepare,
)
from jaxfilter.inference.beliefs import Belief, as_belief, named_like, start_from
from jaxfilter.inference.data import Clock
from jaxfilter.inference.fields import Fields
from jaxfilter.inference.inputs import Inputs, as_one_row, read_inputs
from jaxfilter.inference.outcome import explain
from jaxfilter.inference.results import UpdateInfo
from jaxfilter.inference.stages import assemble_stage, count_outputs
from jaxfilter.kalman import step as one_step
from jaxfilter.kalman.halves import coarseness, finish
from jaxfilter.kalman.methods import Method, Rule, read_rule
from jaxfilter.kalman.system import Curve, Stage, Start
from jaxfilter.kernel import modes
from jaxfilter.models.parameters import PerStep, check_one_series, is_per_step, without_marks
from jaxfilter.models.priors import Gaussian, Prior
from jaxfilter.models.state_space import StateSpaceModel, angles_of, sensor_names


def initial_belief(model: StateSpaceModel) -> Belief:
    """The prior in the form that the steps return, as the carry of a `lax.scan` needs.

    A `Gaussian` with a vector mean and a matrix covariance has that form already.
    """
    return reported(*_initial_belief(model))


def predict(
    model: StateSpaceModel,
    belief: Belief | Prior,
    inputs: Any = None,
    *,
    dt: Any = None,
    step: Any = None,
    method: Method | None = None,
) -> Belief:
    """The belief about the next state.

    Args:
        model: Its prior is not used.
        belief: About the current state.
        inputs: One row, for a model that takes them.
        dt: The time until the next state, for a `Continuous` transition.
        step: The index of the next state, for a model with `PerStep` arrays.
        method: As for `filter`.
    """
    dt = None if dt is None else as_float_array(in_seconds(dt), "dt")
    row = _read_row(model, inputs, step)
    return reported(*_predict(model, belief, *row, dt, read_rule(method)))


def update(
    model: StateSpaceModel,
    belief: Belief | Prior,
    y: Any,
    inputs: Any = None,
    *,
    step: Any = None,
    method: Method | None = None,
    gate: float | None = None,
) -> tuple[Belief, UpdateInfo]:
    """The belief after observing `y`, and what happened. NaN is a missing value.

    The prior is the state at the first observation, so a loop starts with an update. The
    other arguments are those of `predict` and `filter`.

    Examples:
        >>> import jaxfilter as jf
        >>> walk = jf.StateSpaceModel(jf.Gaussian(0, 1), jf.Linear(1, 1), jf.Linear(1, 1))
        >>> belief, info = jf.update(walk, walk.prior, 1.0)
        >>> belief, info = jf.update(walk, jf.predict(walk, belief), 2.0)
        >>> print(f"{belief.mean[0]:.2f} {belief.cov[0, 0]:.2f}")
        1.40 0.60
    """
    row = _read_row(model, inputs, step)
    y = as_real_array(follow(y, sensor_names(model), "y", "the model"), "y")
    result = _update(model, belief, y, *row, read_rule(method, gate))
    return reported(result, result[1].status)


def _read_row(model: StateSpaceModel, inputs: Any, step: Any) -> tuple[Inputs, Any]:
    if step is not None and not is_traced(step):
        for node in filter(is_per_step, jax.tree.leaves(model, is_leaf=is_per_step)):
            if not 0 <= step < (rows := without_marks(node).value.shape[node.batch_axes]):
                raise ValueError(f"step is {step}, but a PerStep array has {rows} rows.")
    return read_inputs(model, inputs, ()), step


def _compiled(function: Callable) -> Callable:
    """As one kernel for a small model, whose checks would take XLA longer than the step."""

    @functools.wraps(function)
    def run(model: StateSpaceModel, belief: Belief | Prior, *others: Any) -> Any:
        is_short = is_small((model, belief), diffuse=not isinstance(belief, Gaussian))
        fused = kernel.fuse(function) if is_short else function
        return fused(model, belief, *others)

    return modes.jit(run)


@modes.jit
def _initial_belief(model: StateSpaceModel) -> tuple[Belief, Int[Array, ""]]:
    (model,) = prepare(model)
    start, status = start_from(model, model.prior)
    belief = differentiate_densely(lambda x, dense: as_belief(_state(x, None, dense)), start)
    return named_like(model.prior, belief), status


@_compiled
def _predict(
    model: StateSpaceModel,
    belief: Belief | Prior,
    inputs: Inputs,
    step: Any,
    dt: Array | None,
    rule: Rule,
) -> tuple[Belief, Int[Array, ""]]:
    model, belief, inputs, dt = prepare(model, belief, inputs, dt)
    fields = _fields(model, "transition", inputs, step)
    if dt is not None:
        check_takes_times(model, "dt")
        check_shape("dt", dt.shape, ())
        fields.clock = Clock(dt.reshape(1, 1), jnp.zeros((1, 1), bool), jnp.array(False))
    start, part, status = _load(model, belief, fields, fields.states)

    def run(start: Start, part: Stage | Curve, dense: bool) -> tuple[Belief, Array | None]:
        state, local, *_ = one_step.predict(rule.method, part, _state(start, part, dense), dense)
        return as_belief(state), local.stalled

    predicted, stalled = differentiate_densely(run, start, part)
    finite = predicted if isinstance(predicted, Gaussian) else predicted.finite
    failed = ~jnp.isfinite(finite.mean).all() | jnp.isnan(finite.cov).any()
    return named_like(belief, predicted), first_of(
        status, explain(model.is_linear, failed, stalled)
    )


@_compiled
def _update(
    model: StateSpaceModel,
    belief: Belief | Prior,
    y: Array,
    inputs: Inputs,
    step: Any,
    rule: Rule,
) -> tuple[Belief, UpdateInfo]:
    model, belief, y, inputs = prepare(model, belief, y, inputs)
    fields = _fields(model, "observation", inputs, step)
    sensors = count_outputs(fields)
    check_shape("y", y.shape, (sensors,), *[()] * (sensors == 1))
    start, part, status = _load(model, belief, fields, sensors)

    def run(start: Start, part: Stage | Curve, y: Vector, dense: bool) -> tuple[Belief, dict]:
        state, _, _, update, found, _ = one_step.update(
            rule, part, _state(start, part, dense), y, dense
        )
        facts = {
            "log_likelihood": finish(found.log_likelihood, found.impossible),
            "innovation": found.innovation,
            "innovation_cov": covariance(update.image),
            "normalised_innovation": found.normalised,
            "rejected": found.rejected > 0,
            "gain": update.gain.overall(),
            "coarseness": coarseness(update.gain, y),
        }
        state = state._replace(
            mean=wrap(state.mean, angles_of(model.transition)),
            factor=triangularise(state.factor, householder=True),
        )
        return as_belief(state), facts

    updated, facts = differentiate_densely(run, start, part, y.reshape(sensors))
    status |= flag(Status.INFINITE_DATA, jnp.isinf(y).any())
    failed = jnp.isnan(facts["log_likelihood"])
    trouble = explain(model.is_linear, failed, coarseness=facts.pop("coarseness"))
    return named_like(belief, updated), UpdateInfo(**facts, status=first_of(status, trouble))


def _state(start: Start, part: Stage | Curve | None, dense: bool) -> one_step.State:
    """One diffuse state has no other to be mistaken for, and a function needs a mean at once."""
    state = one_step.first_state(start, dense, start.is_diffuse and len(start.mean) > 1)
    if state.unknowns is None or not isinstance(part, Curve):
        return state
    state, _ = one_step.solved(state)
    return state._replace(factor=triangularise(state.factor, householder=True))


def _fields(model: StateSpaceModel, name: str, inputs: Inputs, step: Any) -> Fields:
    """One part of the model at one step."""

    def at_step(node: Any) -> Any:
        if isinstance(node, PerStep) and step is None:
            raise ValueError(f"The {name} has a PerStep array, so the call needs step=.")
        return jnp.asarray(node.value)[step] if isinstance(node, PerStep) else node

    if inputs is not None:
        check_takes_inputs(model)
    check_one_series(getattr(model, name), "A step is for one series")
    part = jax.tree.map(at_step, getattr(model, name), is_leaf=is_per_step)
    return Fields(
        name,
        part,
        count_states(model),
        common_type(model),
        inputs=inputs if inputs is None else as_one_row(inputs),
    )


def _load(
    model: StateSpaceModel, belief: Belief | Prior, fields: Fields, size: int
) -> tuple[Start, Stage | Curve, Int[Array, ""]]:
    """The belief and one part of the model, and their faults."""
    part = assemble_stage(fields, size)
    start, status = start_from(model, belief)
    status |= fields.status[0]
    start = start._replace(mean=spoil(start.mean, status))
    return start, jax.tree.map(lambda x: x[0, 0], part), status
