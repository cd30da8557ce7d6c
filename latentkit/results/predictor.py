"""A fit's model and parameters, made ready to be run over rows again and again."""

from collections.abc import Callable
from typing import Any

import numpy as np

from latentkit._compile.runtime import on_device
from latentkit._compile.trees import Layout, Packed
from latentkit.core.batch import Batch
from latentkit.core.latent_model import LatentVariableModel
from latentkit.core.numerics import possible
from latentkit.core.records import Units
from latentkit.data.dataset import Dataset
from latentkit.data.intake import in_range
from latentkit.execution import plain, rows
from latentkit.execution.windows import Cost
from latentkit.results.record import Record, in_time, inputs_of, internal, is_conditional, kept_on_record, schema_of

RowFunction = Callable[..., Any]  # of a model, its parameters, a batch and any further arguments; with the row first


class Predictor:
    """Holds what each call would otherwise pack and hand to the device again, which is much of a small call's time."""

    def __init__(self, fit: Record) -> None:
        self._model, self._params = fit.model.specialise(fit.params, shared=True), on_device(fit.params)
        self._cost = Cost.of(fit.model, Layout.of(fit.params).size)
        self._cost_by_row = self._cost._replace(units=Units.ROWS)
        self._gives_labels = isinstance(fit.model, LatentVariableModel)
        self._inputs, self._dtype = inputs_of(fit), fit.dtype
        self._packed: dict[RowFunction, Packed] = {}
        expects_something = any(self._inputs.expected(schema_of(fit)))
        # Whether any finite numbers, in the order of the columns, are a whole row.
        self.takes_plain_rows = not (
            in_time(fit) or is_conditional(fit) or fit.extras or internal(fit).picked or expects_something
        )

    def _pack(self, function: RowFunction, *arguments: Any) -> Packed:
        if arguments:
            return on_device(Packed.of((function, self._model, *arguments)))
        if function not in self._packed:
            self._packed[function] = on_device(Packed.of((function, self._model)))
        return self._packed[function]

    def map(self, function: RowFunction, data: Dataset, *arguments: Any, by_row: bool = False) -> Any:
        """The function's values for all rows. `by_row` says that it looks at no other row, even in a sequence."""
        cost = self._cost_by_row if by_row else self._cost
        data = data.ungrouped if cost.units is Units.ROWS else data
        return rows.collect(self._pack(function, *arguments), self._params, data, cost.of_data(data))

    def map_possible(self, function: RowFunction, data: Dataset, *arguments: Any) -> np.ndarray:
        """Like `map`, but raise for a row to which the model gives no probability."""
        values = self.map(function, data, *arguments)
        if values.size and not self._is_possible(values.min()):
            row = int(np.argwhere(~self._is_possible(values))[0, 0])
            raise ValueError(
                f"The model gives no probability to {data.place(row)} ({data.format_row(row)}): its values are "
                "impossible there, or too far from every component to score."
            )
        return values

    def map_array(self, function: RowFunction, x: np.ndarray) -> np.ndarray | None:
        """The same for a plain array, with no full reading. None if any row is amiss, so that a reading can say why."""
        values = plain.map_array(self._pack(function), self._params, x, self._dtype, self._cost_by_row, self._is_valid)
        return values if values is not None and self._is_possible(values.min()) else None

    def _is_valid(self, x: np.ndarray) -> bool:
        return in_range(x) and not any(rows.any() for rows, _ in self._inputs.invalid_rows(Batch.of(x)))

    def _is_possible(self, values: Any) -> Any:
        return values >= 0 if values.dtype.kind == "i" and self._gives_labels else possible(values)


@kept_on_record
def predictor_of(fit: Record) -> Predictor:
    return Predictor(fit)


def latent_model_of(fit: Record, method: str, needs: str = "a model with components") -> LatentVariableModel:
    """The model, which must be made of a latent structure and a family."""
    if not isinstance(fit.model, LatentVariableModel):
        raise unsupported(fit, method, needs)
    return fit.model


def unsupported(fit: Record, method: str, needs: str) -> NotImplementedError:
    return NotImplementedError(f"{method} needs {needs}, and this model is {fit.name}.")
