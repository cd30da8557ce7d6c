"""Saved fits: a NumPy archive of the estimates and the history, with a JSON record. Loading runs no code."""

import dataclasses
import io
import json
import os
from typing import IO, Any

import numpy as np

from latentkit._util.checks import one_of, whole_number
from latentkit._util.version import VERSION
from latentkit._util.writing import atomic
from latentkit.core.description import arguments_of, n_columns_in, params_for
from latentkit.core.model import Model
from latentkit.core.module import Node, title
from latentkit.core.records import Context
from latentkit.data.schema import Schema
from latentkit.data.tables import ColumnPositions
from latentkit.engine.loop import Status
from latentkit.engine.search import SearchReport
from latentkit.models.catalogue import BUILT_IN
from latentkit.results.record import Internal, Record, field_values, internal

FORMAT = 1
MAX_BYTES = 2**32  # unpacked
_NOT_JSON = ("model", "params", "estimates", "history", "_internal")  # fields of a record
_KINDS: dict[Any, tuple[str, ...]] = {
    int | float | None: ("log_likelihood", "hard_log_likelihood", "objective", "n_params", "n_obs", "n_groups"),
    int | float: ("n_passes", "n_empty", "n_missing", "n_labelled"),
    dict: ("diagnostics", "fixed", "extras"),
    dict | None: ("prior",),
    str | None: ("message", "groups", "weights"),
}


def save(fit: Record, path: str | os.PathLike[str], durable: bool = True) -> None:
    """Write the file whole or not at all. With `durable`, it is on the disk before this returns."""
    record = {"format": FORMAT, "version": VERSION, "model": describe(fit.model), "fit": facts(fit)}
    arrays: dict[str, Any] = {f"estimates/{name}": values for name, values in fit.estimates.items()}
    if (size := sum(values.nbytes for values in arrays.values())) > MAX_BYTES - 2**24:
        raise ValueError(f"The estimates take {size:,} bytes, past the limit of {MAX_BYTES:,} for a saved model.")
    with atomic(path, durable) as file:
        np.savez_compressed(file, record=np.array(json.dumps(record)), history=fit.history, **arrays)


def facts(fit: Record) -> dict[str, Any]:
    """The fields of a fit that JSON can hold."""
    plain = {name: value for name, value in field_values(fit).items() if name not in _NOT_JSON}
    own = {"picked": internal(fit).picked, "marks": internal(fit).na_values}
    return plain | own | {"search": fit.search and dataclasses.asdict(fit.search)}


def describe(module: Any) -> dict[str, Any]:
    """A built-in module as its name and its arguments. Any other, and one that holds a network, by name alone."""
    name = title(module)
    if BUILT_IN.get(name) is not type(module) or not _is_storable(module):
        return {"name": name}
    return {"name": name, "arguments": {key: _encoded(value) for key, value in arguments_of(module).items()}}


def _is_storable(value: Any) -> bool:
    """Whether JSON can hold it, counting a module of the user's own as its name."""
    if isinstance(value, dict | tuple):
        return all(map(_is_storable, value.items() if isinstance(value, dict) else value))
    if isinstance(value, Node):
        return BUILT_IN.get(title(value)) is not type(value) or _is_storable(arguments_of(value))
    return isinstance(value, str | int | float | None)


def _encoded(value: Any) -> Any:
    if isinstance(value, dict):  # whose keys JSON could not hold
        return {"items": _encoded(tuple(value.items()))}
    if isinstance(value, tuple):
        return list(map(_encoded, value))
    return describe(value) if isinstance(value, Node) else value


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(_decoded(value["items"])) if "items" in value else _build(value)
    return tuple(map(_decoded, value)) if isinstance(value, list) else value


class _Refused(ValueError):
    """A whole file that cannot be loaded as asked."""


def _build(description: dict[str, Any]) -> Any:
    module = BUILT_IN.get(description["name"])
    if module is None or "arguments" not in description:
        raise _Refused(
            f"it uses {description['name']}, with a part or a network of your own. Pass it: lk.load(path, model=...)."
        )
    return module(**{key: _decoded(v) for key, v in description["arguments"].items()})


def read_saved(path: str | os.PathLike[str], model: Model | None) -> Record:
    """The inverse of `save`. A file that is damaged in any way gives a ValueError."""
    with open(path, "rb") as file:
        try:
            return _read(file if file.seekable() else io.BytesIO(file.read()), model)
        except _Refused as error:
            raise ValueError(f"Cannot load {path}: {error}") from None
        except Exception as error:  # zipfile, zlib and NumPy have a dozen kinds of error for a changed byte
            other = "" if model is None else " Or the model that was passed is not the one that it holds."
            raise ValueError(f"{path} is not a saved latentkit model, or it is damaged ({error}).{other}") from None


def _read(file: IO[bytes], model: Model | None) -> Record:
    with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        assert archive.zip is not None
        if (size := sum(member.file_size for member in archive.zip.infolist())) > MAX_BYTES:
            raise _Refused(f"it unpacks to {size:,} bytes, past the limit of {MAX_BYTES:,}.")
        if (member := archive.zip.testzip()) is not None:  # NumPy may stop reading before the checksum
            raise ValueError(f"the checksum of {member} is wrong")
        record = json.loads(archive["record"].item())
        if record["format"] > FORMAT:
            raise _Refused(
                f"it has format {record['format']}, written by latentkit {record['version']}, and latentkit "
                f"{VERSION} reads formats up to {FORMAT}. Upgrade latentkit."
            )
        estimates = {name.partition("/")[2]: archive[name] for name in archive if name.startswith("estimates/")}
        history = archive["history"]
    if model is None:
        model = _build(record["model"])
        assert model is not None
    elif describe(model) != record["model"]:
        raise _Refused(f"it holds {record['model']}, but the model passed is {describe(model)}.")
    fields = record["fit"]
    n_columns = whole_number("n_columns", fields["n_columns"], 1)
    if n_columns_in(model, estimates) not in (None, n_columns):
        raise ValueError("its estimates and its columns disagree")
    for name in ("columns", "alphabets", "covariates", "classes"):
        fields[name] = _decoded(fields.get(name))
    n_covariates = whole_number("n_covariates", fields.get("n_covariates", 0), 0, MAX_BYTES // 2**12)
    alphabets, extras = fields["alphabets"] or (None,) * n_columns, tuple(fields.get("extras", ()))
    schema = Schema(fields["columns"], alphabets, fields["covariates"], n_covariates, extras)
    model = model.prepare(Context(schema))
    picked = fields.pop("picked")
    fields["_internal"] = Internal(picked and ColumnPositions(*picked), tuple(fields.pop("marks", ())))
    fields["status"] = fields["status"] and Status(fields["status"])
    fields["search"] = fields["search"] and SearchReport(**fields["search"])
    params = params_for(model, estimates, schema, fields["dtype"])
    fit = Record(model, params, estimates, history=history, **{"n_params": model.n_params(params), **fields})
    _refuse_inconsistent(fit)
    return fit


def _refuse_inconsistent(fit: Record) -> None:
    """An archive can be whole and still have lost a member, or hold a record that was edited."""
    if fit.estimates.keys() != fit.model.estimates(fit.params).keys():
        raise ValueError("its estimates are not those of its model")
    counts = {"columns": (fit.columns, fit.n_columns), "alphabets": (fit.alphabets, fit.n_columns)}
    for name, (given, count) in (counts | {"covariates": (fit.covariates, fit.n_covariates)}).items():
        if given is not None and not (isinstance(given, tuple) and len(given) == count):
            raise ValueError(f"its {name} are not {count} in number")
    for kind, names in _KINDS.items():
        for name in names:
            if not isinstance(getattr(fit, name), kind):
                raise ValueError(f"its {name} is of the wrong type")
    one_of("dtype", fit.dtype, ["float64", "float32"])
    if fit.history.ndim != 1 or any(each.dtype.kind not in "biuf" for each in (fit.history, *fit.estimates.values())):
        raise ValueError("its history or its estimates are not numbers")
