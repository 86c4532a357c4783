"""The linear transition or observation."""

from typing import Any

import equinox as eqx

from jaxfilter.models.labelled import Labels, align
from jaxfilter.models.parameters import Parameter, as_optional_parameter, as_parameter


class Linear(eqx.Module):
    """The map x ↦ matrix·x + offset + control·u + driving·w, with w ~ N(0, cov).

    Any argument may be wrapped in `PerStep`, or marked to be learned.

    Args:
        matrix: [outputs, states]. A number stands for a 1×1 matrix.
        cov: A matrix, a vector (its diagonal) or a number. It may be singular.
        offset: [outputs].
        control: [outputs, inputs], applied to each row u of `inputs`.
        driving: [outputs, noises], through which the noise enters. The noise of the
            outputs then has the covariance driving·cov·drivingᵀ.

    Examples:
        >>> import jaxfilter as jf
        >>> motion = jf.Linear([[1, 1], [0, 1]], 0.01, driving=[[0.5], [1]])
    """

    matrix: Parameter
    cov: Parameter
    offset: Parameter | None
    control: Parameter | None
    driving: Parameter | None
    labels: Labels = eqx.field(static=True, default=Labels(), repr=False)

    def __init__(
        self, matrix: Any, cov: Any, offset: Any = None, control: Any = None, driving: Any = None
    ) -> None:
        if callable(cov):
            raise ValueError("cov is a function or OfState, which Nonlinear takes, but not Linear.")
        (cov, offset, control, driving), self.labels = align(matrix, cov, offset, control, driving)
        self.matrix = as_parameter(matrix, "matrix")
        self.cov = as_parameter(cov, "cov")
        self.offset = as_optional_parameter(offset, "offset")
        self.control = as_optional_parameter(control, "control")
        self.driving = as_optional_parameter(driving, "driving")
