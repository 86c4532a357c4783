"""Make any transition or observation linear near the current belief."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, PyTree

from jaxfilter.core.angles import wrap
from jaxfilter.core.arrays import dotted, product
from jaxfilter.core.matrices import Vector
from jaxfilter.factors.covariance import Noise
from jaxfilter.factors.factor import Factor
from jaxfilter.factors.triangle import nudged, triangle_of_matrix
from jaxfilter.kalman import hybrid
from jaxfilter.kalman.halves import correct, observe
from jaxfilter.kalman.methods import Method
from jaxfilter.kalman.system import Curve, Local, Rows, Stage


def needs_belief(method: Method, part: Stage | Curve, observes: bool) -> bool:
    """Whether linearising takes the covariance as well as the mean."""
    if isinstance(part, Stage):
        return False
    iterates = observes and method.iterations > 1
    return method.uses_covariance or iterates or part.integration is not None


def linearise(method: Method, part: Stage | Curve, mean: Vector, belief: Noise | None) -> Local:
    """`belief` is the covariance as a triangle, if it is needed."""
    if isinstance(part, Stage):
        return part.at(mean)
    part, mean, belief = part.if_live((part, mean, belief))
    if part.integration is not None:
        assert belief is not None
        local = hybrid.propagate(method, part, mean, belief)
    else:
        local = _linearise_function(method, part, mean, belief)
    local = local._replace(value=wrap(local.value, part.angles))
    return jax.tree.map(lambda x: jnp.where(part.live > 0, x, 0), local)


def linearise_observation(
    method: Method, part: Stage | Curve, mean: Vector, belief: Noise | None, y: Vector, dense: bool
) -> Local:
    """As `linearise`, with the iterations of an update. The map is still centred on `mean`."""

    def at(point: Vector) -> Local:
        local = linearise(method, part, point, belief)
        return local if isinstance(part, Stage) else finite_where_missing(local, y)

    if isinstance(part, Stage) or method.iterations == 1:
        return at(mean)

    def iterate(last: tuple, _: None) -> tuple[tuple, None]:
        assert belief is not None
        local = at(point := last[0])
        local = local._replace(value=local.value + product(local.matrix, mean - point))
        update = observe(belief.factor(dense), local, ~jnp.isnan(y), dense)
        return (correct(mean, update.gain, local, y, part.angles).mean, local), None

    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(at, mean))
    return lax.scan(iterate, (mean, blank), length=method.iterations)[0][1]


@dataclass(frozen=True, eq=False)
class Relinearisation:
    """A recorded step's map, as a function for derivatives to be taken of.

    Attributes:
        fields: Those of `Rows` that `make` reads.
        belief: The triangle that it was made around, if it needed one.
    """

    make: Callable[[dict, Vector, Noise | None], Local]
    fields: dict[str, PyTree]
    belief: Noise | Factor | None

    @property
    def arrays(self) -> dict[str, Array]:
        """Under their names in a `System`."""
        return {f"rows.{dotted(path)}": x for path, x in jax.tree.leaves_with_path(self.fields)}

    @property
    def bends(self) -> bool:
        return any(isinstance(x, Curve) for x in self.fields.values())

    def __call__(self, arrays: dict[str, Array], mean: Vector, change: Any) -> tuple:
        """The value, the matrix and the noise, with those arrays and a `change` in the belief."""
        fields = jax.tree.unflatten(
            jax.tree.structure(self.fields), (self.arrays | arrays).values()
        )
        belief = self.belief and nudged(self.belief.basis, self.belief.weights, change)
        found = self.make(fields, mean, belief)
        return found.value, found.matrix, found.noise.cov


def relinearisations(
    method: Method, row: Rows, predicted: Factor, filtered: Noise | None
) -> tuple[Relinearisation, Relinearisation]:
    """Of the transition and of the observation."""

    def move(fields: dict, mean: Vector, belief: Noise | None) -> Local:
        return linearise(method, fields["transition"], mean, belief)

    def see(fields: dict, mean: Vector, belief: Noise | None) -> Local:
        return linearise_observation(method, fields["observation"], mean, belief, fields["y"], True)

    around = predicted if needs_belief(method, row.observation, observes=True) else None
    return (
        Relinearisation(move, {"transition": row.transition}, filtered),
        Relinearisation(see, {"observation": row.observation, "y": row.y}, around),
    )


def _linearise_function(method: Method, part: Curve, mean: Vector, belief: Noise | None) -> Local:
    size, noise = len(mean), part.mean_noise(method, mean, belief)
    if part.additive:
        value, matrix, error = part.linearised(method, mean, belief)
    else:
        # The noise joins the state, and the slope in it says how it enters.
        if belief is not None:
            belief = jax.tree.map(_side_by_side, belief, triangle_of_matrix(noise.cov))
        both = jnp.concatenate([mean, jnp.zeros_like(noise.weights)])
        value, slopes, error = part.linearised(method, both, belief)
        matrix, noise = slopes[:, :size], noise.through(slopes[:, size:])
    return Local(value, matrix, noise if error is None else noise.plus(error))


def _side_by_side(first: PyTree, second: PyTree) -> PyTree:
    return jnp.concatenate([first, second]) if first.ndim == 1 else block_diag(first, second)


def finite_where_missing(local: Local, y: Vector) -> Local:
    """A sensor that has no reading need not be defined at this state."""
    missing = jnp.isnan(y)[:, None]

    def mend(rows: PyTree, unread: PyTree = missing) -> PyTree:
        return jnp.where(unread & ~jnp.isfinite(rows), 0, rows)

    cov, basis, weights = local.noise
    noise = Noise(mend(cov, missing | missing.T), mend(basis), weights)
    return local._replace(matrix=mend(local.matrix), noise=noise)
