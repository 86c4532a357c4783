"""Standard errors on the natural scale, from the curvature that a survey measured."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxfilter.learning.coordinates import Coordinates
from jaxfilter.learning.marks import Mark, room, shift_odds
from jaxfilter.learning.search import Found
from jaxfilter.learning.survey import Caveat

# An entry is not identified if a flat direction moves it by this share of its standard error.
_MOST_DRIFT = 0.3


def standard_errors(
    coordinates: Coordinates, found: Found, converged: Bool[Array, ""]
) -> tuple[list[Array], list[Array]]:
    """For each mark's entries: the errors, NaN where there is a caveat, and the caveats."""
    unknown: list[tuple[Array, Any]]
    if len(found.basis) < len(found.position):
        unknown = [(jnp.zeros_like(x.value), Caveat.TOO_MANY_PARAMETERS) for x in coordinates.marks]
    else:
        unknown = _by_delta_method(coordinates, found)
    errors, caveats = [], []
    for mark, (error, caveat) in zip(coordinates.marks, unknown, strict=True):
        caveat = jnp.where(mark.held, 0, jnp.where(converged, caveat, Caveat.NOT_CONVERGED))
        errors.append(jnp.where(caveat == Caveat.NONE, jnp.where(mark.held, 0, error), jnp.nan))
        caveats.append(caveat.astype(jnp.int32))
    return errors, caveats


def interval_end(mark: Mark, distance: Array) -> Array:
    """The value moved by `distance`, on the scale of logarithms or log-odds if it has limits."""
    low, high = (jnp.asarray(limit, mark.value.dtype) for limit in mark.limits())
    below, above = room(mark.value, low, high)
    rate = jnp.isfinite(low) / below + jnp.isfinite(high) / above
    limited = (rate > 0) & (distance != 0)
    return jnp.where(
        limited, shift_odds(mark.value, low, high, distance * rate), mark.value + distance
    )


def _by_delta_method(coordinates: Coordinates, found: Found) -> list[tuple[Array, Array]]:
    position, directions = found.position, found.basis.T
    sound, flat = (found.caveats == caveat for caveat in (Caveat.NONE, Caveat.SINGULAR))
    shares = map(coordinates.split, (position, _length(directions, sound)))
    on_edge = (found.caveats == Caveat.BOUNDARY) | coordinates.join(
        [mark.on_edge(*share) for mark, *share in zip(coordinates.marks, *shares, strict=True)]
    )

    def changes(at: Array, directions: Array) -> list[Array]:
        return jax.vmap(lambda x: jax.jvp(coordinates.values_at, (at,), (x,))[1])(directions)

    # On an edge the slopes vanish, so a point elsewhere tells what depends on what.
    reaches = changes(jnp.full_like(position, 0.1), jnp.diag(on_edge.astype(position.dtype)))
    results = []
    for change, reach in zip(changes(position, directions), reaches, strict=True):
        error = _length(change, sound)
        caveat = jnp.where(_length(change, flat) <= _MOST_DRIFT * error, 0, Caveat.SINGULAR)
        results.append((error, jnp.where((abs(reach) > 0).any(0), Caveat.BOUNDARY, caveat)))
    return results


def _length(rows: Array, chosen: Bool[Array, " rows"]) -> Array:
    """The root of the sum of squares of the chosen rows, which float32 may not hold."""
    rows = abs(jnp.where(chosen.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0))
    largest = rows.max(0)
    return largest * jnp.sqrt(jnp.square(rows / jnp.where(largest > 0, largest, 1)).sum(0))
