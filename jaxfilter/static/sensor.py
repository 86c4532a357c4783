"""Repeated, independent measurements of a vector that does not change."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxfilter import kernel
from jaxfilter.core.angles import wrap
from jaxfilter.core.arrays import as_float_array, check_shape
from jaxfilter.core.batching import for_each
from jaxfilter.core.labels import (
    Names,
    check_same_order,
    follow,
    follow_columns,
    labels_of,
    names_of,
)
from jaxfilter.core.matrices import Matrix, Vector
from jaxfilter.core.rounding import root
from jaxfilter.core.status import Status, first_of, flag
from jaxfilter.factors.factor import draw
from jaxfilter.inference.fields import Fields
from jaxfilter.inference.inputs import in_models_order
from jaxfilter.inference.stages import assemble_stage, count_outputs, takes_inputs
from jaxfilter.kalman.linearisation import linearise
from jaxfilter.kalman.methods import Extended
from jaxfilter.kalman.system import Curve, Stage
from jaxfilter.models.labelled import labels_in
from jaxfilter.models.linear import Linear
from jaxfilter.models.nonlinear import Nonlinear, OfState
from jaxfilter.models.parameters import check_one_series
from jaxfilter.models.priors import Gaussian
from jaxfilter.static.whitening import Whitener, whitener

Observation = Linear | Nonlinear


class Sensor(NamedTuple):
    """`part` has a row for each measurement, or one for all. `cov` holds diagonals or matrices."""

    part: Stage | Curve
    cov: Float[Array, "count m"] | Float[Array, "count m m"]
    status: Int[Array, ""]

    def tangent(self, x: Float[Array, " n"]) -> tuple[Float[Array, "count m"], Array]:
        """The expected measurements at x, and their slopes [count, m, n]."""
        fuses = isinstance(self.part, Curve) and self.part.function.is_small
        found = for_each(kernel.fuse(tangent) if fuses else tangent, self.part, x[None])
        return jax.tree.map(partial(_for_all, count=len(self.cov)), found)

    def draw(self, x: Float[Array, " n"], key: PRNGKeyArray) -> Float[Array, "count m"]:
        noise = self.part.noise
        assert noise is not None
        normals = jax.random.normal(key, (noise.weights.shape[1], len(self.cov)), x.dtype).T
        if self.cov.ndim == 2:
            errors = root(noise.weights) * normals
        else:
            errors = for_each(draw, noise.factor(dense=False), normals)
        return wrap(self.tangent(x)[0] + errors, self.part.angles, axis=1)


def tangent(part: Stage | Curve, x: Vector) -> tuple[Vector, Matrix]:
    return linearise(Extended(), part, x, None)[:2]


def _for_all(rows: Array, count: int) -> Array:
    return jnp.broadcast_to(rows, (count, *rows.shape[1:]))


class Readings(NamedTuple):
    sensor: Sensor
    ys: Float[Array, "count m"]
    whiten: Whitener

    @property
    def status(self) -> Int[Array, ""]:
        infinite = flag(Status.INFINITE_DATA, jnp.isinf(self.ys).any())
        return first_of(self.sensor.status | infinite, flag(Status.SINGULAR, ~self.whiten.sound))

    def rows(self, x: Float[Array, " n"]) -> tuple[Float[Array, "rows n"], Float[Array, " rows"]]:
        """The slopes and the residuals at x, in units of the noise."""
        expected, slopes = self.sensor.tangent(x)
        residuals = jnp.where(self.whiten.observed, self.ys, 0) - expected
        residuals = wrap(residuals, self.sensor.part.angles, axis=1)
        return self.whiten(slopes), self.whiten(residuals[..., None])[:, 0]


def check_observation(observation: Any, inputs: Any) -> None:
    if not isinstance(observation, Observation):
        raise TypeError(
            f"observation must be Linear or Nonlinear, but is {type(observation).__name__}."
        )
    check_one_series(observation, "An estimate is of one unknown")
    if inputs is not None and not takes_inputs(observation):
        raise ValueError("inputs are given, but the observation takes none.")


def read_given(observation: Any, ys: Any, inputs: Any) -> tuple[Array, Array | None]:
    """The values of `ys` follow the observation's names, and `inputs` the rows of `ys`."""
    check_observation(observation, inputs)
    if labels_of(inputs) is not None and len(inputs) > 1:
        inputs = follow(inputs, labels_of(ys), "inputs", "ys")
    ys = follow_columns(ys, labels_in(observation).outputs, "ys", "the observation")
    return as_float_array(ys, "ys"), read_inputs(observation, inputs)


def read_inputs(observation: Any, inputs: Any) -> Array | None:
    return (
        None if inputs is None else as_float_array(in_models_order(observation, inputs), "inputs")
    )


def unknown_names(observation: Any, belief: Any) -> Names:
    """`belief` is a prior, or a value of the unknowns."""
    columns = labels_in(observation).states
    if not isinstance(belief, Gaussian):
        return columns or names_of(belief)
    check_same_order({"the prior": belief.names, "the observation's columns": columns})
    return belief.names or columns


def read_unknown(value: Any, names: Names, name: str = "start") -> Array | None:
    return None if value is None else as_float_array(follow(value, names, name, "the model"), name)


def as_measurements(
    observation: Observation, like: Float[Array, " n"], ys: Array, inputs: Array | None
) -> Float[Array, "count m"]:
    """A vector is one measurement, unless a measurement is one number."""
    if not ys.size:
        raise ValueError(f"ys is empty: its shape is {ys.shape}.")
    first = None if inputs is None else jnp.zeros((1, *inputs.shape[1:]), inputs.dtype)
    size = count_outputs(_fields(observation, like, first, 1))
    check_shape("ys", ys.shape, ("count", size), *([("count",), ()] if size == 1 else [(size,)]))
    return ys.reshape(-1, size)


def read_sensor(
    observation: Observation, like: Float[Array, " n"], inputs: Array | None, count: int
) -> Sensor:
    """`like` has the size and the type of the unknown."""
    if not getattr(observation, "additive", True) or isinstance(observation.cov, OfState):
        raise ValueError(
            "This needs an observation whose noise is additive, and not OfState. Use linear_mmse."
        )
    fields = _fields(observation, like, inputs, count)
    size = count_outputs(fields)
    part = jax.tree.map(lambda x: x[0], assemble_stage(fields, size))
    assert part.noise is not None
    # A long diagonal must never become a matrix.
    plain = getattr(observation, "driving", None) is None
    diagonal = plain and fields.read("cov", (size, size), (size,), ()).ndim < 4
    cov = _for_all(part.noise.weights if diagonal else part.noise.cov, count)
    return Sensor(part, cov, fields.status[0])


def read_readings(
    observation: Observation, like: Float[Array, " n"], ys: Array, inputs: Array | None
) -> Readings:
    ys = as_measurements(observation, like, ys, inputs)
    sensor = read_sensor(observation, like, inputs, len(ys))
    return Readings(sensor, ys, whitener(sensor.cov, ~jnp.isnan(ys)))


def input_rows(inputs: Array | None, count: int) -> Float[Array, "count inputs"] | None:
    if inputs is None:
        return None
    check_shape(
        "inputs",
        inputs.shape,
        (count, "inputs"),
        (count,),
        reason=", with a row for each measurement",
    )
    return inputs.reshape(count, -1)


def _fields(observation: Observation, like: Array, inputs: Array | None, count: int) -> Fields:
    rows = input_rows(inputs, count)
    return Fields(
        "observation",
        observation,
        len(like),
        like.dtype,
        count,
        None if rows is None else rows[None],
    )
