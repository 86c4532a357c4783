"""Look around a point: for anywhere better, and for the curvature of the loss.

A descent also stalls on a plateau, such as the logarithm of a variance that is far too
small, at a saddle, and in a narrow valley. A survey follows one direction for each
coordinate, both ways, until the loss bends upwards. Each direction is made conjugate to
those before it, so together they factor the inverse Hessian, with every step length
suited to its direction. Moving to the lowest point of each is Newton's method.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxfilter.learning.coordinates import Position
from jaxfilter.learning.descents import Terrain, longest_step
from jaxfilter.learning.marks import ANGLE_STRIDE, LOG_STRIDE
from jaxfilter.learning.objective import Point, choose

MOST_SURVEYED = 256
NOTICEABLE = 0.01  # nats
_MOST_TRIALS = 24
_MOST_LEAPS = 4
_FARTHEST_STRIDES = 16
_DOWNHILL, _UPHILL, _LEAP, _CLOSE, _GAUGE = range(5)


class Caveat(enum.IntEnum):
    """Why an estimate has no standard error."""

    NONE = 0
    SINGULAR = 1
    BOUNDARY = 2
    NOT_CONVERGED = 3
    TOO_MANY_PARAMETERS = 4
    NOT_COMPUTED = 5


class _Side(NamedTuple):
    """A trial, relative to the point. It is `found` if the loss bends by about the aim."""

    move: Float[Array, " surveyed"]
    turn: Float[Array, " surveyed"]
    found: Bool[Array, ""]

    @property
    def bend(self) -> Float[Array, ""]:
        return (self.move * self.turn).sum()


class _Bracket(NamedTuple):
    """The next length to try, between those known to be too short and too long."""

    length: Float[Array, ""]
    short: Float[Array, ""]
    long: Float[Array, ""]
    trials: Int[Array, ""]


class Survey(NamedTuple):
    """The state of a survey.

    Attributes:
        centre: The point that it looks around, which moves to any better one.
        basis: Its columns are the directions, each about a standard error long.
        caveats: For each direction, why the loss is no parabola along it.
        blocked: Whether the loss falls along a direction, but no step can follow it.
        lowest: The best trial along the current direction, and its `gain`.
    """

    centre: Point
    basis: Float[Array, "surveyed surveyed"]
    caveats: Int[Array, " surveyed"]
    blocked: Bool[Array, ""]
    column: Int[Array, ""]
    stage: Int[Array, ""]
    bracket: _Bracket
    downhill: _Side
    lowest: Point
    gain: Float[Array, ""]

    @property
    def finished(self) -> Bool[Array, ""]:
        return self.column == len(self.basis)

    @property
    def gauging(self) -> Bool[Array, ""]:
        return self.stage == _GAUGE

    @property
    def current(self) -> Bool[Array, " surveyed"]:
        return jnp.arange(len(self.basis)) == self.column

    @property
    def direction(self) -> Float[Array, " surveyed"]:
        return jnp.where(self.current, self.basis, 0).sum(1)

    def slope(self, point: Point) -> Float[Array, ""]:
        return (point.gradient[: len(self.basis)] * self.direction).sum()


def begin(point: Point, terrain: Terrain) -> Survey:
    scales, no, zero = abs(jnp.diagonal(terrain.basis)), jnp.array(False), jnp.int32(0)
    return Survey(
        centre=point,
        basis=jnp.diag(scales),
        caveats=jnp.zeros(len(scales), jnp.int32),
        blocked=no,
        column=zero,
        stage=jnp.int32(_DOWNHILL),
        bracket=_open(jnp.sqrt(_aim(terrain))),
        downhill=_Side(scales, scales, no),
        lowest=point,
        gain=jnp.zeros_like(point.loss),
    )


def begin_gauging(point: Point, terrain: Terrain, first: int) -> Survey:
    """A survey that stays where it is, and only finds the scale of each coordinate from `first`."""
    return begin(point, terrain)._replace(column=jnp.int32(first), stage=jnp.int32(_GAUGE))


def propose(survey: Survey) -> Position:
    position = survey.centre.position
    backwards = (survey.slope(survey.centre) > 0) ^ (survey.stage == _UPHILL)
    move = jnp.where(backwards, -1, 1) * survey.bracket.length * survey.direction
    return position + jnp.pad(move, (0, len(position) - len(move)))


def absorb(survey: Survey, trial: Point, terrain: Terrain) -> Survey:
    centre = survey.centre
    # Over a long way, the gradients at the two ends tell nothing about the gain.
    far = trial.is_finite & (survey.bracket.length > _stride(survey, terrain))
    gain = jnp.where(far, centre.loss - trial.loss, centre.gain(trial))
    better = (gain > survey.gain + far * (centre.rounding + terrain.material)) & ~survey.gauging
    survey = choose(better, survey._replace(lowest=trial, gain=gain), survey)

    side, bracket, ended = _search_side(survey, trial, gain, terrain)
    # Where the loss falls and is no parabola, the other side has nothing to add.
    turns = (survey.stage == _DOWNHILL) & (side.found | (survey.gain <= terrain.material))
    marked = _note_edge(survey, side, bracket)
    after = choose(turns, _turn(marked, side, terrain), _measure(marked, side, trial, terrain))
    after = choose(survey.gauging, _gauge(survey, side, terrain), after)
    after = choose(ended, after, survey._replace(bracket=bracket))
    after = choose(survey.stage == _LEAP, _leap(survey, gain, terrain), after)
    return choose(after.stage == _CLOSE, _next_direction(after, terrain), after)


def _aim(terrain: Terrain) -> Float[Array, ""]:
    """The bend at which to measure: well above rounding, yet within the parabola."""
    return jnp.minimum(8 * terrain.material, NOTICEABLE)


def _open(length: Array) -> _Bracket:
    return _Bracket(length, jnp.zeros_like(length), jnp.full_like(length, jnp.inf), jnp.int32(0))


def _stride(survey: Survey, terrain: Terrain) -> Float[Array, ""]:
    return longest_step(survey.direction, terrain.strides[: len(survey.basis)])


def _search_side(
    survey: Survey, trial: Point, gain: Array, terrain: Terrain
) -> tuple[_Side, _Bracket, Bool[Array, ""]]:
    """Close in on a length at which the loss bends by about the aim. Says when to stop."""
    centre, size, aim = survey.centre, len(survey.basis), _aim(terrain)
    length, short, long, trials = survey.bracket
    move = (trial.position - centre.position)[:size]
    turn = (trial.gradient - centre.gradient)[:size]
    bend = jnp.where(survey.gauging, abs((move * turn).sum()), (move * turn).sum())
    # Beyond a hump, only the loss itself shows that the trial went too far.
    excess = jnp.maximum(
        bend, -gain - centre.rounding - jnp.maximum((centre.gradient[:size] * move).sum(), 0)
    )
    # Wider on the second side, so that a parabola passes at the same length.
    margin = jnp.where(survey.stage == _UPHILL, 4, 1)
    too_long = ~(excess <= 4 * margin * aim)
    found = ~too_long & (bend >= aim / (16 * margin))
    short, long = jnp.where(too_long, short, length), jnp.where(too_long, length, long)

    shrink = jnp.where(trial.is_finite, jnp.maximum(jnp.sqrt(aim / excess), 1e-4), 1 / 16)
    following = length * jnp.where(too_long, shrink, jnp.clip(jnp.sqrt(aim / abs(bend)), 4, 16))
    following = jnp.where((short > 0) & (long < jnp.inf), short * jnp.sqrt(long / short), following)
    farthest = _FARTHEST_STRIDES * _stride(survey, terrain)
    narrow = long < short * jnp.where(survey.gain > aim, 1.5, 1.001)
    ended = found | narrow | (short >= farthest) | (trials + 1 >= _MOST_TRIALS)
    bracket = _Bracket(jnp.minimum(following, farthest), short, long, trials + 1)
    return _Side(move, turn, found), bracket, ended


def _gauge(survey: Survey, side: _Side, terrain: Terrain) -> Survey:
    scale = jnp.where(side.found, survey.bracket.length / jnp.sqrt(abs(side.bend)), 1)
    # Near an inflection the curvature says nothing, and the slope limits the scale.
    most = terrain.objective.data.ys.size**0.5 / (4 * abs(survey.slope(survey.centre)))
    return survey._replace(
        basis=survey.basis * jnp.where(survey.current, jnp.minimum(scale, most), 1),
        column=survey.column + 1,
        bracket=_open(jnp.sqrt(_aim(terrain))),
    )


def _note_edge(survey: Survey, side: _Side, bracket: _Bracket) -> Survey:
    steep = abs(survey.slope(survey.centre)) > NOTICEABLE + survey.centre.rounding
    cornered = (survey.stage == _DOWNHILL) & ~side.found & (bracket.long < jnp.inf)
    return survey._replace(blocked=survey.blocked | cornered & steep)


def _turn(survey: Survey, side: _Side, terrain: Terrain) -> Survey:
    length = jnp.where(side.found, survey.bracket.length, jnp.sqrt(_aim(terrain)))
    return survey._replace(stage=jnp.int32(_UPHILL), bracket=_open(length), downhill=side)


def _measure(survey: Survey, side: _Side, trial: Point, terrain: Terrain) -> Survey:
    """After the last side of a direction. Leap to its lowest point, if that is worth it."""
    downhill = choose(survey.stage == _DOWNHILL, side, survey.downhill)
    survey = _conjugate(survey, downhill, side, _aim(terrain))
    newton = abs(survey.slope(survey.centre))
    leaps = downhill.found & side.found & (newton**2 / 2 > terrain.material)
    if ANGLE_STRIDE in terrain.strides:
        # Correlations of the wrong sign can hold a variance at zero, where they have no
        # effect to be seen. So go on from where that variance begins to matter.
        is_log = (survey.current & (terrain.strides[: len(survey.basis)] == LOG_STRIDE)).any()
        lifts = is_log & ~downhill.found & side.found
        survey = survey._replace(centre=choose(lifts, trial, survey.centre))
    return survey._replace(
        stage=jnp.where(leaps, _LEAP, _CLOSE).astype(jnp.int32),
        bracket=_open(jnp.minimum(newton, _stride(survey, terrain))),
    )


def _leap(survey: Survey, gain: Array, terrain: Terrain) -> Survey:
    trials = survey.bracket.trials + 1
    landed = (gain > terrain.material) | (trials >= _MOST_LEAPS)
    promise = survey.slope(survey.centre) ** 2 / 2
    sound = ~(survey.current & (survey.caveats != Caveat.NONE)).any()
    refused = landed & (survey.gain <= terrain.material) & sound
    return survey._replace(
        stage=jnp.where(landed, _CLOSE, _LEAP).astype(jnp.int32),
        bracket=survey.bracket._replace(length=survey.bracket.length / 4, trials=trials),
        blocked=survey.blocked | refused & (promise > NOTICEABLE + survey.centre.rounding),
    )


def _next_direction(survey: Survey, terrain: Terrain) -> Survey:
    moves = survey.gain > terrain.material
    return survey._replace(
        centre=choose(moves, survey.lowest, survey.centre),
        column=survey.column + 1,
        stage=jnp.int32(_DOWNHILL),
        bracket=_open(jnp.sqrt(_aim(terrain))),
        gain=jnp.zeros_like(survey.gain),
    )


def _conjugate(survey: Survey, downhill: _Side, uphill: _Side, aim: Array) -> Survey:
    """Judge and scale the current direction, and make the later ones conjugate to it."""
    basis, index = survey.basis, jnp.arange(len(survey.basis))
    earlier = jnp.where((index < survey.column) & (survey.caveats == Caveat.NONE), basis, 0)
    move, turn = (downhill.move - uphill.move) / 2, (downhill.turn - uphill.turn) / 2
    bend = (move * turn).sum()
    # The part of the bend that the earlier directions could undo is not this one's own:
    # what is left of them in it, and how a flat valley curves away from it.
    overlap, swerve = ((earlier * x[:, None]).sum(0) for x in (turn, uphill.turn + turn))
    own = bend - (overlap * overlap).sum() - 2 * (swerve * swerve).sum()

    both = downhill.found & uphill.found
    mirrored = both & (abs(downhill.move + uphill.move).max() < abs(move).max())
    flat = jnp.where(mirrored, ~(own > bend / 2), ~(downhill.found | uphill.found))
    even = abs(downhill.bend - uphill.bend) < (downhill.bend + uphill.bend) / 2
    sound = mirrored & even & ~flat
    caveat = jnp.where(sound, Caveat.NONE, jnp.where(flat, Caveat.SINGULAR, Caveat.BOUNDARY))

    direction = (move - (earlier * overlap).sum(1)) / jnp.sqrt(jnp.where(sound, own, bend))
    slid = (survey.gain > aim) & ~both
    direction = jnp.where(slid, downhill.move / jnp.sqrt(1 + survey.gain), direction)
    usable = jnp.isfinite(direction).all() & (survey.current & (direction != 0)).any()
    direction = jnp.where((mirrored | slid) & usable, direction, survey.direction)
    shares = (basis * turn[:, None]).sum(0) / jnp.sqrt(own)
    basis -= jnp.where(sound & (index > survey.column), direction[:, None] * shares, 0)
    return survey._replace(
        basis=jnp.where(survey.current, direction[:, None], basis),
        caveats=jnp.where(survey.current, caveat.astype(jnp.int32), survey.caveats),
    )
