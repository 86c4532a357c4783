"""A model and its data as plain arrays, in the one form that the passes work on.

A pass is for one series. Outside it, every array has the series on its first axis, which has
length 1 if they all share the array.
"""

from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxfilter.core.angles import Angles
from jaxfilter.core.arrays import dotted, product
from jaxfilter.core.functions import Map, Traced
from jaxfilter.core.matrices import Mask, Matrix, Scalar, Vector
from jaxfilter.factors.augmented import Unknowns
from jaxfilter.factors.covariance import Noise, from_flat
from jaxfilter.factors.factor import Factor, add, diffuse_factor
from jaxfilter.kalman.methods import Linearised, Method, Rule, Spread, linearise_with, read_rule
from jaxfilter.kalman.recursion import Schedule

Tree = TypeVar("Tree")


class Start(NamedTuple):
    """A prior, whose `diffuse` is 1 for each diffuse state, or a belief from part of the way.

    A belief has `unknowns` in place of `diffuse`, and the `excess` that rounding left in its mean.
    """

    mean: Float[Array, "..."]
    noise: Noise
    diffuse: Float[Array, "..."] | None = None
    unknowns: Unknowns | None = None
    excess: Float[Array, "..."] | None = None

    @property
    def is_diffuse(self) -> bool:
        return self.diffuse is not None or self.unknowns is not None

    def factor(self, dense: bool) -> Factor:
        """It leaves out unknowns whose evidence is pending."""
        factor = self.noise.factor(dense, self.diffuse)
        if self.unknowns is None:
            return factor
        directions = jnp.where(self.unknowns.are_pending, 0, self.unknowns.directions)
        return add(factor, diffuse_factor(directions))


class Local(NamedTuple):
    """A linear map with noise, centred on a mean: x ↦ value + matrix·(x − mean) + noise.

    `stalled` is 1 where it comes from an integration that ran out of steps.
    """

    value: Vector
    matrix: Matrix
    noise: Noise
    stalled: Scalar | None = None


class Stage(NamedTuple):
    """A linear map with noise. Its control inputs are folded into the offset.

    A transition's `forgetting` divides the covariance of the state before it moves. An
    observation has `sizes`, the largest that the entries of its matrix become, if the filter is to
    watch for diffuse states that are alike.
    """

    matrix: Float[Array, "..."]
    offset: Float[Array, "..."] | None
    noise: Noise
    forgetting: Float[Array, "..."] | None = None
    sizes: Float[Array, "..."] | None = None

    @property
    def angles(self) -> Angles:
        return ()

    @property
    def adds_noise(self) -> bool:
        return True

    def at(self, mean: Vector) -> Local:
        image = product(self.matrix, mean)
        return Local(image if self.offset is None else image + self.offset, self.matrix, self.noise)


class Integration(eqx.Module):
    gap: Float[Array, "..."]
    tol: float | None = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    max_dt: float | None = eqx.field(static=True)


class Scatter(eqx.Module):
    """A covariance as a function of the state, flat: a matrix, its diagonal or a number."""

    function: Traced
    inputs: PyTree

    def __call__(self, state: Vector) -> Vector:
        return self.function(state, self.inputs)


class Curve(eqx.Module):
    """A nonlinear map with noise, or a drift, or a log-density.

    Attributes:
        function: Of the state, the inputs, and any noise or observation that it takes.
        noise: None for a density.
        live: 0 for a step that only pads the series, where the function may be undefined.
        integration: If the function is a drift.
        scatter: If the noise depends on the state. `noise` is then standard normal.
    """

    function: Traced
    inputs: PyTree
    noise: Noise | None
    live: Float[Array, "..."]
    integration: Integration | None = None
    angles: Angles = eqx.field(static=True, default=())
    additive: bool = eqx.field(static=True, default=True)
    scatter: Scatter | None = None

    @property
    def adds_noise(self) -> bool:
        """Whether `noise` is what a step adds to the function's value."""
        return self.additive and self.integration is None and self.scatter is None

    @property
    def functions(self) -> list[Traced]:
        return [self.function, *([self.scatter.function] if self.scatter else [])]

    def noise_at(self, state: Vector) -> Noise:
        assert self.noise is not None
        return from_flat(self.scatter(state), self.function.size) if self.scatter else self.noise

    def mean_noise(self, method: Method, mean: Vector, belief: Noise | None) -> Noise:
        """Over a belief, as the method sees it."""
        if (scatter := self.scatter) is None:
            return self.noise_at(mean)
        near = Map(scatter, mean, scatter.function.size, scatter.function.mode)
        found = linearise_with(method, near, belief and Spread(belief.basis, belief.weights))
        return from_flat(found.value, self.function.size)

    def __call__(self, state: Vector, second: Vector | None = None) -> Vector:
        return self.function(state, self.inputs, second)

    def linearised(self, method: Method, mean: Vector, belief: Noise | None) -> Linearised:
        """If the noise is an argument, it has joined the state at its end."""
        assert self.noise is not None
        size = len(mean) - (0 if self.additive else len(self.noise.weights))

        def apply(x: Vector) -> Vector:
            return self(x[:size], None if self.additive else x[size:])

        # The rate of an angle is not an angle.
        angles = () if self.integration else self.angles
        near = Map(apply, mean, self.function.size, self.function.mode, angles)
        return linearise_with(method, near, belief and Spread(belief.basis, belief.weights))

    def if_live(self, arguments: Tree) -> Tree:
        """The same values, through which a padding step sends no NaN to a derivative."""
        live = self.live > 0
        return jax.tree.map(
            lambda x: jnp.where(live, x, lax.stop_gradient(x)) if eqx.is_inexact_array(x) else x,
            arguments,
        )


class Rows(NamedTuple):
    """What the loop reads. Each array has a time axis, of length 1 if it is constant.

    A step updates and then predicts, so here row t of `transition` *starts* at t.
    `draws` are standard normal numbers, for sampling. Series that have the same gaps share one
    array of where they are `seen`.
    """

    transition: Stage | Curve
    observation: Stage | Curve
    y: Float[Array, "..."]
    draws: Float[Array, "..."] | None = None
    seen: Bool[Array, "..."] | None = None

    @property
    def observed(self) -> Mask:
        return ~jnp.isnan(self.y) if self.seen is None else self.seen

    def for_covariances(self) -> "Rows":
        """All that the covariances of a linear model depend on, but for the start and the gaps."""
        moves, sees = (stage._replace(offset=None) for stage in self.stages)
        return Rows(moves, sees, None, None, self.seen)  # type: ignore[arg-type]

    def is_constant(self, time_axis: int) -> bool:
        """Whether the covariances of a linear model take the same step every time."""
        return all(x.shape[time_axis] == 1 for x in jax.tree.leaves(self.for_covariances()))

    @property
    def stages(self) -> tuple[Stage, Stage]:
        """The transition and the observation of a linear model."""
        assert isinstance(self.transition, Stage) and isinstance(self.observation, Stage)
        return self.transition, self.observation

    @property
    def fades(self) -> bool:
        return isinstance(self.transition, Stage) and self.transition.forgetting is not None

    @property
    def functions(self) -> list[Traced]:
        return [x for part in self[:2] if isinstance(part, Curve) for x in part.functions]


class System(NamedTuple):
    """`rule` is None if the gains do not depend on the data."""

    start: Start
    rows: Rows
    last_draws: Float[Array, "..."] | None = None
    rule: Rule | None = None

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of states and sensors, outside a pass."""
        return self.start.mean.shape[-1], self.rows.y.shape[-1]

    def by_path(self) -> dict[str, Array]:
        """Each array under its name, such as "start.mean", in the order of the leaves."""
        return {dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(self)}

    def replacing(self, arrays: dict[str, Array]) -> "System":
        return jax.tree.unflatten(jax.tree.structure(self), (self.by_path() | arrays).values())


class Plan(NamedTuple):
    """How to run the passes.

    Attributes:
        schedule: For the time loop.
        dense: Whether the pass is to be differentiated, and so needs dense weights.
        rule: The system's.
        augmented: Whether diffuse states may wait for firm evidence. No backward pass can follow.
        segments: In how many parts a backward pass takes the series, to keep its tape short.
    """

    schedule: Schedule
    dense: bool
    rule: Rule | None
    augmented: bool = False
    segments: int = 1

    @property
    def method(self) -> Method:
        return (self.rule or read_rule(None)).method
