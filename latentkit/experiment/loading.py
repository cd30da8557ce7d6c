"""From a TOML file or a dict to a config, with errors that name the key."""

import contextlib
import dataclasses
import json
import os
import re
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from latentkit._util.checks import listed, suggest
from latentkit.experiment.config import Config, Data, Settings, Simulation
from latentkit.experiment.sweeps import expanded

SWEPT = "data", "models", "baselines", "fit", "seeds"
SECTIONS = {"": Config, "data": Data, "data.simulate": Simulation, "fit": Settings}
_ADAPTER = TypeAdapter(Config)


def read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no config {path}.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}.") from None


def load(config: str | os.PathLike[str] | Mapping[str, Any], folder: Path | None = None) -> Config:
    """Read and validate a config, and expand its sweeps.

    Paths in a file are relative to that file's folder. Paths in a dict are relative to `folder`, or by default to the
    working directory.
    """
    if not isinstance(config, Mapping):
        return load({"title": Path(config).stem, **read_toml(Path(config))}, Path(config).parent)
    given = json.loads(json.dumps(dict(config), default=_plain))
    for name in given.keys() & SWEPT:
        given[name] = expanded(given[name], name)
    if isinstance(given.get("criteria"), str):
        given["criteria"] = [given["criteria"]]
    for data in given.get("data", ()):
        if isinstance(data, dict):
            for name in data.keys() & {"columns", "covariates", "missing", "text"}:
                if isinstance(data[name], str | int | float):
                    data[name] = [data[name]]
    for name in given.keys() & {"models", "baselines"}:
        given[name] = [{"name": each} if isinstance(each, str) else each for each in given[name]]
    try:
        checked = _ADAPTER.validate_json(json.dumps(given))
    except ValidationError as errors:
        raise ValueError(_explained(errors.errors())) from None
    return dataclasses.replace(checked, root=str(Path(folder or ".", checked.root).resolve()))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | range):
        return np.asarray(value).tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise ValueError(f"A config holds text, numbers, lists and tables, and names its models; got {value!r}.")


def _explained(errors: list[Any]) -> str:
    """One message for pydantic's errors. An unknown key comes first, since a misspelt key also leaves one missing."""
    error = min(errors, key=lambda each: not each["type"].startswith("unexpected"))
    *parents, key = [part for part in error["loc"] if isinstance(part, str)] or [""]
    while ".".join(parents) not in SECTIONS:  # the rest names a member of a union
        *parents, key = parents
    where = ".".join([*parents, key])
    types = typing.get_type_hints(SECTIONS[".".join(parents)])
    known = [name for name in types if not name.startswith("_")]
    if error["type"].startswith("unexpected"):
        homes = [name or "the top, above any [table]" for name, each in SECTIONS.items() if key in each.__annotations__]
        hint = suggest(key, known) + (f" A key of that name belongs in {homes[0]}." if homes else "")
        return f"The config has an unknown key {where!r}.{hint} The keys there are {listed(known, 30)}."
    if error["type"] == "missing":
        return f"The config needs the key {where!r}."
    hint = ""
    with contextlib.suppress(AttributeError):  # there is a suggestion only if the choices are words
        hint = suggest(error["input"], typing.get_args(types[key]))
    if isinstance(error["input"], list) and types[key] == list[str] | None:
        hint = f" To try several lists, write {key} = {{ sweep = [[...], [...]] }}."
    if isinstance(error["input"], str) and re.fullmatch(r"\d+ ?(-|\.\.|to) ?\d+", error["input"]):
        hint = ' Write a range as "0:9".'
    wanted = error["msg"].removeprefix("Input ").replace("an object", "a table").replace("a valid ", "of type ")
    return f"{where} {wanted}, got {error['input']!r}.{hint}"
