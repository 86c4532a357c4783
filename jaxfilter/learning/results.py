"""The result of every kind of fit."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxfilter.core.arrays import in_full_precision, is_traced, normal_quantile
from jaxfilter.kernel import modes
from jaxfilter.kernel.modes import unchecked
from jaxfilter.learning import tables
from jaxfilter.learning.coordinates import marks_in, names_in, replace_marks
from jaxfilter.learning.loop import Stop
from jaxfilter.learning.uncertainty import interval_end
from jaxfilter.models.functions import as_function, closes_over_tracer
from jaxfilter.models.parameters import is_marked, without_marks
from jaxfilter.models.state_space import StateSpaceModel

Build = Callable[[PyTree], StateSpaceModel]


class Fit(eqx.Module):
    """The result of a fit. For separate fits every array has their axes; `fits[i]` picks one.

    Attributes:
        marked: What was passed to the fit, with its marks at the estimates. Another fit
            can start from it.
        log_likelihood: Summed over the series that share the model, without any log prior.
        stop: Why the fit stopped, as a `Stop`.
        steps: How many it took.
        status: Of each series under the fitted model.
        observations: The number of time steps at which anything was observed, or of rows.
        parameter_count: How many numbers were free to change.
    """

    marked: PyTree
    log_likelihood: Float[Array, "*batch"]
    stop: Int[Array, "*batch"]
    steps: Int[Array, "*batch"]
    status: Int[Array, "..."]
    observations: Int[Array, "*batch"]
    parameter_count: int = eqx.field(static=True)
    _built: StateSpaceModel | Build | None
    _errors: list[Array]
    _caveats: list[Array]
    _history: Float[Array, "*batch steps"]

    @property
    def params(self) -> PyTree:
        """What was passed to the fit, with plain arrays in place of the marks."""
        return without_marks(self.marked)

    @property
    def model(self) -> Any:
        if not callable(self._built):
            return self.params if self._built is None else self._built
        if jnp.ndim(self.stop):
            raise ValueError(
                "build makes a function that closes over the parameters, and a batch of models "
                "cannot hold that. Use fits[i].model, or jax.vmap over the fits themselves."
            )
        return self._built(self.params)

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        return self.stop == Stop.CONVERGED.value

    @property
    def history(self) -> Float[Array, "*batch steps"]:
        """The log-likelihood, plus any log prior, at the start and after each step.

        NaN follows the last step if other fits took more, or under a transformation.
        """
        if is_traced((self.steps, self._history)):
            return self._history
        return jnp.asarray(np.asarray(self._history)[..., : np.max(self.steps) + 1])

    @property
    @unchecked
    def standard_errors(self) -> PyTree:
        """Like `params`, from the Hessian: 0 for what is not learned, NaN with a caveat."""
        return self._like_params(self._errors, jnp.zeros_like)

    @property
    def caveats(self) -> PyTree:
        """Like `params`: the `Caveat` of each entry, which says why its error is NaN."""
        return self._like_params(self._caveats, lambda x: jnp.zeros_like(x, jnp.int32))

    @property
    @unchecked
    def aic(self) -> Float[Array, "*batch"]:
        return 2 * self.parameter_count - 2 * self.log_likelihood

    @property
    @unchecked
    def bic(self) -> Float[Array, "*batch"]:
        observations = jnp.asarray(self.observations, jnp.result_type(self.log_likelihood))
        return self.parameter_count * jnp.log(observations) - 2 * self.log_likelihood

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The lower and upper ends of each entry's confidence interval, like `params`.

        For an entry that has limits, it is symmetric in the logarithm or the log-odds.
        """
        lower, upper = (replace_marks(self.marked, ends) for ends in self._ends(level))
        return lower, upper

    def summary(self, level: float = 0.95) -> str:
        """The outcome and a table of the estimates, as text."""
        if np.ndim(self.stop):
            return tables.describe_many(self.stop, self._estimates(level))
        return tables.describe_one(self._facts(), self._estimates(level), level)

    def rebuilt(self, build: Build) -> "Fit":
        """The same fit, with `build(params)` as its model."""

        def model_or_recipe(params: PyTree) -> StateSpaceModel | Build:
            model = in_full_precision(build)(params)
            return as_function(build, "build") if closes_over_tracer(model) else model

        each = model_or_recipe
        for _ in range(jnp.ndim(self.stop)):
            each = eqx.filter_vmap(each)
        return dataclasses.replace(self, _built=each(self.params))

    def __getitem__(self, index: Any) -> "Fit":
        if not jnp.ndim(self.stop):
            raise TypeError("This is a single fit, so it cannot be indexed.")
        if not is_traced(index):
            np.empty(self.stop.shape)[index]  # raises where JAX would clamp the index
        part = jax.tree.map(lambda x: x[index] if eqx.is_array(x) else x, self)
        return part.rebuilt(part._built) if callable(part._built) else part

    def __repr__(self) -> str:
        learned = tables.listing(names_in(self.marked))
        if not eqx.is_array(self.stop) or is_traced(self):
            return f"Fit(learned: {learned})"
        if self.stop.ndim:
            converged = np.sum(self.converged)
            return f"Fit({converged} of {self.stop.size} converged, learned: {learned})"
        return (
            f"Fit({Stop(int(self.stop)).name} after {self.steps} steps, "
            f"log_likelihood={self.log_likelihood:.8g}, learned: {learned})"
        )

    def _facts(self) -> dict[str, Any]:
        return {
            "converged": bool(self.converged),
            "stopped": tables.REASONS[Stop(int(self.stop))],
            "steps": int(self.steps),
            "observations": int(self.observations),
            "log-likelihood": f"{self.log_likelihood:.8g}",
            "AIC": f"{self.aic:.8g}",
            "BIC": f"{self.bic:.8g}",
        }

    def _like_params(self, arrays: Iterable[Array], blank: Callable) -> PyTree:
        def clear(node: Any) -> Any:
            return blank(node) if eqx.is_array(node) or isinstance(node, float) else node

        return replace_marks(jax.tree.map(clear, self.marked, is_leaf=is_marked), arrays)

    def _ends(self, level: float) -> tuple[list[Array], list[Array]]:
        return _both_ends(marks_in(self.marked), self._errors, normal_quantile(level))

    def _estimates(self, level: float) -> list[tables.Estimate]:
        columns = marks_in(self.marked), self._errors, *self._ends(level), self._caveats
        return list(map(tables.Estimate, names_in(self.marked), *columns))


@modes.jit
def _both_ends(marks: list, errors: list[Array], width: Array) -> tuple[list[Array], list[Array]]:
    lower, upper = (
        [
            interval_end(mark, (sign * width * x).astype(x.dtype))
            for mark, x in zip(marks, errors, strict=True)
        ]
        for sign in (-1, 1)
    )
    return lower, upper
