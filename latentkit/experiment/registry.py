"""Models, families, gates and algorithms, built from their names and arguments."""

import contextlib
import functools
import hashlib
import inspect
import json
import modulefinder
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import latentkit
from latentkit._util.checks import listed, suggest
from latentkit.core.model import Model
from latentkit.core.module import Module
from latentkit.data.files import folders
from latentkit.engine.algorithms import Algorithm
from latentkit.experiment.config import Spec

NESTED_KEYS = {"family", "expert", "gate", "algorithm"}  # arguments that are built in turn, even from a bare name
_imported: set[str] = set()  # files that plug-ins imported. Two plug-ins may each have one of the same name


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Say where in the config an error comes from."""
    try:
        yield
    except (ValueError, TypeError, NotImplementedError) as error:
        raise ValueError(f"In {where}: {error}") from None


def cause(error: Exception) -> str:
    """The error as text. Its type is named unless it is a ValueError, since a user's own code may raise anything."""
    return str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"


def digest(path: Path) -> str:
    """The SHA-256 hash of a file, or of a folder's tables and its partition columns."""
    if path.is_dir():
        files = folders.table_files(path)
        columns = [json.dumps(each) for each in folders.partitions(path, files) if each]
        return hashlib.sha256(" ".join([*map(digest, files), *columns]).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Registry:
    """Builds the objects that a config names, and keeps the hashes of the plug-in files that it loaded."""

    def __init__(self, root: str) -> None:
        self.root = Path(root)
        self.hashes: dict[str, str] = {}
        self._modules: dict[str, types.ModuleType] = {}

    def model(self, spec: Spec, where: str) -> Model:
        model = self.build(spec, where, functools.partial(_built_in, kind=Model))
        if not isinstance(model, Model):
            raise ValueError(
                f"In {where}: {spec['name']} is not a model. A family or a distribution goes inside one: "
                f'name = "Mixture", family = "{spec["name"]}".'
            )
        return model

    def algorithm(self, spec: Spec | str) -> Algorithm:
        return self.build(spec, "fit.algorithm", functools.partial(_built_in, kind=Algorithm))

    def build(self, spec: Spec | str, where: str, find: Callable[[str], Any]) -> Any:
        """Build the object that `spec` describes. `find` looks up the class for a name that is not a plug-in."""
        arguments = dict(spec) if isinstance(spec, dict) else {"name": spec}
        with located(where):
            if not isinstance(name := arguments.pop("name", None), str):
                near = [key for key in arguments if suggest(key, ["name"]) or key in ("model", "type", "kind")]
                raise ValueError('the key "name" is needed' + (f", perhaps in place of {near[0]!r}." if near else "."))
            maker = self._plug_in(name) if ":" in name or name.endswith(".py") else find(name)
            _check_arguments(name, maker, arguments)
        arguments = {key: self._argument(key, value, f"{where}.{key}") for key, value in arguments.items()}
        with located(f"{where} ({name})"):
            try:
                return maker(**arguments)
            except Exception as error:
                raise ValueError(cause(error)) from error

    def _argument(self, key: str, value: Any, where: str) -> Any:
        if key == "families" and isinstance(value, dict):  # for Independent, where "a+b" names two columns
            return {tuple(name.split("+")): self._argument("family", each, where) for name, each in value.items()}
        has_name = isinstance(value, dict) and "name" in value
        if has_name or (key in NESTED_KEYS and isinstance(value, dict | str)):
            return self.build(value, where, functools.partial(_built_in, kind=Module))
        return None if value == "None" else _hashable(value)

    def _plug_in(self, name: str) -> Callable[..., Any]:
        file, _, attribute = name.rpartition(":")
        if not file.endswith(".py"):
            raise ValueError(f"write a plug-in as path.py:Class, got {name!r}.")
        if file not in self._modules:
            if not (path := (self.root / file).resolve()).is_file():
                near = suggest(path.name, [each.name for each in path.parent.glob("*.py")])
                raise ValueError(f"there is no file {path}.{near}")
            try:
                hashes = {each: digest(each) for each in _sources(path)}
                self._modules[file] = _module(path, tuple(hashes.items()))
            except Exception as error:
                raise ValueError(f"{file} failed to load: {type(error).__name__}: {error}") from error
            for each, value in hashes.items():
                self.hashes[Path(file).parent.joinpath(os.path.relpath(each, path.parent)).as_posix()] = value
        names = [key for key, value in vars(self._modules[file]).items() if callable(value) and key[0] != "_"]
        if attribute not in names:
            raise ValueError(f"{file} defines no {attribute!r}.{suggest(attribute, names)} It has {listed(names)}.")
        return getattr(self._modules[file], attribute)


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _built_in(name: str, kind: type) -> type:
    def suits(name: str) -> bool:
        found = getattr(latentkit, name)
        return (
            isinstance(found, type) and issubclass(found, kind) and found is not kind and not inspect.isabstract(found)
        )

    if name in latentkit.__all__ and suits(name):
        return getattr(latentkit, name)
    names = list(filter(suits, latentkit.__all__))
    raise ValueError(f"{name!r} is not known.{suggest(name, names)} Choose from {listed(names, 40)}, or path.py:Class.")


def _check_arguments(name: str, maker: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    parameters = inspect.signature(maker).parameters.values()
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    unknown = [key for key in arguments if key not in named]
    if unknown and not any(each.kind is each.VAR_KEYWORD for each in parameters):
        key = unknown[0]
        raise ValueError(f"{name} has no key {key!r}.{suggest(key, named)} It takes {listed(named, 30) or 'none'}.")
    if missing := [key for key, each in named.items() if each.default is each.empty and key not in arguments]:
        raise ValueError(f"{name} needs the key {missing[0]!r}.")


def _sources(path: Path) -> list[Path]:
    """The plug-in's file, and the files beside it that it imports."""
    finder = modulefinder.ModuleFinder([str(path.parent)], excludes=["latentkit"])
    finder.run_script(str(path))
    return sorted({Path(file) for each in finder.modules.values() if (file := getattr(each, "__file__", None))})


@functools.cache
def _module(path: Path, hashes: tuple[tuple[Path, str], ...]) -> types.ModuleType:
    """Load a plug-in. The cache is keyed by `hashes`, so unchanged code compiles once and changed code is reloaded."""
    files = {str(file) for file, _ in hashes if file != path}
    _imported.update(files)
    for name, each in list(sys.modules.items()):
        if getattr(each, "__dict__", {}).get("__file__") in _imported:
            del sys.modules[name]
    module = types.ModuleType(f"{path.stem}_{dict(hashes)[path][:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if files:  # The folder goes first on the path, as a script's does. It stays there, since a method may import later.
        sys.path[:] = [str(path.parent), *(each for each in sys.path if each != str(path.parent))]
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def call_text(spec: Spec | str, paths: bool = False) -> str:
    """The spec written as a Python call. With `paths`, the names of plug-ins include their files."""
    arguments = {"name": spec} if isinstance(spec, str) else dict(spec)
    name = arguments.pop("name")
    nested = {
        key for key, value in arguments.items() if key in NESTED_KEYS or (isinstance(value, dict) and "name" in value)
    }
    listing = ", ".join(f"{k}={call_text(v, paths) if k in nested else repr(v)}" for k, v in arguments.items())
    return f"{name if paths else name.rpartition(':')[2]}({listing})"
