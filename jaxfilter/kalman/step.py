"""The step, `update` and then `predict`, which the online calls take once and the passes scan."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfilter.core import xla
from jaxfilter.core.matrices import Flag, Mask, Matrix, Scalar, Vector
from jaxfilter.core.repetition import anywhere
from jaxfilter.factors import augmented
from jaxfilter.factors.augmented import Unknowns
from jaxfilter.factors.covariance import Noise
from jaxfilter.factors.elimination import Householder
from jaxfilter.factors.factor import (
    Factor,
    add,
    diffuse_directions,
    finite_covariance,
    pack,
    transform,
)
from jaxfilter.factors.operations import triangularise
from jaxfilter.factors.triangle import triangle_of
from jaxfilter.kalman.halves import (
    Correction,
    Lookback,
    Update,
    advance,
    apply_gate,
    correct,
    is_wide,
    move,
    observe,
)
from jaxfilter.kalman.linearisation import linearise, linearise_observation, needs_belief
from jaxfilter.kalman.methods import Method, Rule
from jaxfilter.kalman.system import Curve, Local, Stage, Start, Tree

COVARIANCE_PARTS = "cov", "factor", "directions", "evidence"


class State(NamedTuple):
    """A belief within a filter.

    Attributes:
        excess: How much too large rounding has made the mean, in float32.
        unknowns: Diffuse states that wait for firmer evidence. While there are any, the mean and
            the factor are given that they are zero.
    """

    mean: Vector
    factor: Factor
    excess: Vector | None = None
    unknowns: Unknowns | None = None


class Updated(NamedTuple):
    """The state to go on from, and what happened, in which any unknowns are solved for."""

    state: State
    predicted_mean: Vector
    observation: Local
    covariances: Update
    means: Correction
    householder: Householder


class Predicted(NamedTuple):
    """`around` is the covariance that the transition was linearised in, if it needed one."""

    state: State
    transition: Local
    around: Noise | None
    lookback: Lookback | None


def first_state(start: Start, dense: bool, defers: bool, triangular: bool = True) -> State:
    """If it `defers`, diffuse states may wait for firm evidence."""
    factor, unknowns = start.factor(dense), None
    if triangular:
        factor = triangularise(factor, householder=True)
    if defers:
        unknowns = augmented.without_evidence(jnp.zeros_like(diffuse_directions(factor)))
        if start.unknowns is not None:
            unknowns = _where(start.unknowns.are_pending, start.unknowns, unknowns)
    if start.mean.dtype == jnp.float64:
        return State(start.mean, factor, None, unknowns)
    excess = jnp.zeros_like(start.mean) if start.excess is None else start.excess
    return State(start.mean, factor, excess, unknowns)


def covariance_parts(triangle: Factor, unknowns: Unknowns | None) -> dict[str, Matrix]:
    """What a user's belief holds of a state, besides its mean."""
    parts = {"cov": finite_covariance(triangle), "factor": pack(triangle)}
    if triangle.diffuse is None:
        return parts
    directions = diffuse_directions(triangle)
    unknowns = unknowns or augmented.without_evidence(jnp.zeros_like(directions))
    return parts | {"directions": directions + unknowns.directions, "evidence": unknowns.packed()}


def update(
    rule: Rule,
    sensor: Stage | Curve,
    state: State,
    y: Vector,
    dense: bool,
    *,
    motion: Stage | Curve | None = None,
    looks_back: bool = False,
) -> Updated:
    """Condition a state, whose factor is a triangle, on `y`.

    Args:
        motion: The transition that follows. If it is known, care is taken only where needed.
        looks_back: Whether a backward pass follows.
    """
    (mean, factor, excess, _), log_integral = solved(state)
    around = None
    if needs_belief(rule.method, sensor, observes=True):
        own = Noise(finite_covariance(factor), factor.basis, factor.weights)
        around = triangle_of(factor) if dense else own
    observation = linearise_observation(rule.method, sensor, mean, around, y, dense)
    householder = motion is None or is_wide(factor, observation, motion, dense)
    covariances = observe(factor, observation, ~jnp.isnan(y), dense, householder, looks_back)
    means = correct(mean, covariances.gain, observation, y, sensor.angles, excess)
    if rule.gate is not None:
        covariances, means = apply_gate(rule.gate, mean, covariances, means)
    after = State(means.mean, covariances.filtered, means.excess)
    updated = Updated(after, mean, observation, covariances, means, householder)
    if state.unknowns is None:
        return updated
    assert isinstance(sensor, Stage)
    return _with_unknowns(updated, state, log_integral, sensor, y, dense)


def predict(
    method: Method,
    motion: Stage | Curve,
    state: State,
    dense: bool,
    householder: Householder = True,
    earlier: Update | None = None,
) -> Predicted:
    """Move a state. The lookback leads from it to the update `earlier`, if that is given."""
    mean, factor, excess, unknowns = state
    around = None
    if needs_belief(method, motion, observes=False):
        around = triangle_of(factor, householder)
        if earlier is None and not dense and factor.diffuse is None:  # fewer sources will do
            factor = Factor(around.basis, around.weights)
    transition = linearise(method, motion, mean, around)
    if isinstance(motion, Stage):
        mean, excess = move(motion, mean, excess)
    else:
        mean, excess = transition.value, jax.tree.map(jnp.zeros_like, excess)
    linear = motion if isinstance(motion, Stage) else transition
    factor, lookback = advance(factor, linear, dense, householder, earlier)
    if unknowns is not None:
        moved = transform(transition.matrix, Factor(unknowns.directions, unknowns.scales))
        unknowns = unknowns._replace(directions=moved.basis)
    return Predicted(State(mean, factor, excess, unknowns), transition, around, lookback)


def is_firm(sensor: Stage | Curve, observed: Mask, found: Update) -> Flag | None:
    """Whether an update with no unknowns is the one that it would be with them, if it is asked."""
    if not isinstance(sensor, Stage) or sensor.sizes is None:
        return None
    directions = lax.stop_gradient(diffuse_directions(found.predicted))
    firm = partial(augmented.is_firm_update, directions, *_loadings(sensor, observed), found.gain)
    return xla.shortcut(directions.any(), firm, lambda: jnp.array(True))


def _loadings(sensor: Stage, observed: Mask) -> tuple[Matrix, Matrix]:
    """The observed rows of its matrix, and the sizes that they are judged against."""
    sizes = abs(sensor.matrix) if sensor.sizes is None else sensor.sizes
    return jnp.where(observed[:, None], sensor.matrix, 0), sizes


def solved(state: State) -> tuple[State, Scalar | None]:
    """The state with no unknowns, and the log of the integral over them."""
    if state.unknowns is None:
        return state, None
    found = augmented.solve_if_pending(state.unknowns)
    return State(
        state.mean + found.mean, add(state.factor, found.factor), state.excess
    ), found.log_integral


def _with_unknowns(
    usual: Updated,
    state: State,
    log_integral: Scalar | None,
    sensor: Stage,
    y: Vector,
    dense: bool,
) -> Updated:
    """Take the augmented filter's update in place of the `usual` one, where that is not firm."""
    unknowns, observed = state.unknowns, ~jnp.isnan(y) & (usual.means.rejected == 0)
    assert unknowns is not None
    directions = unknowns.directions + diffuse_directions(state.factor)
    seen, sizes = _loadings(sensor, observed)
    is_usual = ~unknowns.are_pending
    is_usual &= augmented.is_firm_update(directions, seen, sizes, usual.covariances.gain)
    after, nothing = usual.state, jax.tree.map(jnp.zeros_like, unknowns)
    absorbed = after._replace(unknowns=nothing), after, usual.means.log_likelihood

    def deferring() -> tuple[State, State, Scalar]:
        finite = observe(
            state.factor._replace(diffuse=None), sensor, observed, dense, householder=True
        )
        means = correct(state.mean, finite.gain, sensor.at(state.mean), y, excess=state.excess)
        left, shift, log_density = augmented.observe(
            unknowns._replace(directions=directions), seen, sizes, finite.gain, means.decorrelated
        )
        found, mean = augmented.solve(left), means.mean + shift
        whole = State(mean + found.mean, add(finite.filtered, found.factor), means.excess)
        padded = add(finite.filtered, jax.tree.map(jnp.zeros_like, found.factor))
        waiting = State(mean, padded, means.excess, left)
        log_likelihood = log_density + found.log_integral - log_integral
        is_firm = augmented.is_firm(left, unknowns) & observed.any()
        kept = _where(is_firm, whole._replace(unknowns=nothing), waiting)
        return _where(is_usual, absorbed, (kept, whole, log_likelihood))

    kept, whole, log_likelihood = lax.cond(anywhere(~is_usual), deferring, lambda: absorbed)
    return usual._replace(
        state=kept,
        covariances=usual.covariances._replace(filtered=whole.factor),
        means=usual.means._replace(mean=whole.mean, log_likelihood=log_likelihood),
    )


def _where(condition: Flag, first: Tree, second: Tree) -> Tree:
    return jax.tree.map(partial(jnp.where, condition), first, second)
