"""Sweeps: a table of settings with lists in it stands for every combination."""

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

MAX_FITS = 100_000
LONG_TEXT = 60  # a list or table with this many characters is numbered in the results instead of shown
# Settings for which a list is a single value and not a sweep. A dotted name applies only within that table.
LISTS = {
    "columns",
    "covariates",
    "lengths",
    "uses",
    "alphabet",
    "allowed",
    "missing",
    "data.text",
    "inputs.a",
    "inputs.p",
    "prior.mean",
    "prior.scale",
}
TABLES = {"estimates", "init", "fixed"}  # settings for which a table of arrays is a single value
COLUMNS = {"groups", "weights", "labels", "truth", "trials", "offset"}  # these name a column, even with "1:3"
DEFAULT = "default"  # stands for leaving a setting out, since TOML has no null


def expanded(value: Any, where: str, key: str = "") -> list[Any]:
    """The distinct values that `value` stands for. None stands for a setting that is left out."""
    found = _expanded(value, where, key)
    return list({json.dumps(each, sort_keys=True): each for each in found}.values())


def _is_list(where: str, key: str) -> bool:
    return key in LISTS or any(f"{table}.{key}" in LISTS for table in re.split(r"[.\[]", where))


def _expanded(value: Any, where: str, key: str) -> list[Any]:
    if isinstance(value, dict) and value.keys() == {"value"}:
        return [value["value"]]
    if isinstance(value, dict) and value.keys() == {"sweep"}:
        if not isinstance(value["sweep"], list) or not value["sweep"]:
            raise ValueError(f"{where}.sweep must be a list with at least one value.")
        return [None if each == DEFAULT else each for each in value["sweep"]]
    if isinstance(value, list | dict) and (_is_list(where, key) or (key in TABLES and isinstance(value, dict))):
        return [value]
    if isinstance(value, list):
        if not value:
            raise ValueError(f"{where} is an empty list, so there would be nothing to run.")
        found = []
        for i, each in enumerate(value):
            found += _expanded(each, f"{where}[{i}]", key)
            refuse_past_limit(len(found), where)
        return found
    if isinstance(value, dict):
        options = [_expanded(each, f"{where}.{name}", name) for name, each in value.items()]
        refuse_past_limit(math.prod(map(len, options)), where)
        pairs = (zip(value, values, strict=True) for values in itertools.product(*options))
        return [{name: each for name, each in pair if each is not None} for pair in pairs]
    if isinstance(value, str) and where.rpartition(".")[2] in COLUMNS and where.startswith("data"):
        return [value]
    if isinstance(value, str) and (ends := re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", value)):
        first, last = map(int, ends.groups())
        if first > last:
            raise ValueError(f"{where} is the range {value!r}, which is empty. Put the smaller number first.")
        refuse_past_limit(last - first + 1, where)
        return list(range(first, last + 1))
    return [None if value == DEFAULT else value]


def refuse_past_limit(count: int, where: str) -> None:
    if count > MAX_FITS:
        raise ValueError(f"{where} asks for at least {count:,} fits, past the limit of {MAX_FITS:,}. Split the config.")


def single(value: Any, key: str = "") -> Any:
    """Write `value` so that it is not read as a sweep."""
    if isinstance(value, dict) and key not in LISTS | TABLES and value.keys() not in ({"value"}, {"sweep"}):
        return {name: single(each, name) for name, each in value.items() if each is not None}
    try:
        return value if _expanded(value, "", key) == [value] else {"value": value}
    except ValueError:
        return {"value": value}


def flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings into dotted names. A nested `name` goes under its parent's key, such as "family"."""
    found = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name not in TABLES:
            found |= {key.removesuffix(".name"): each for key, each in flat(value, f"{prefix}{name}.").items()}
        else:
            found[prefix + name] = value
    return found


def varying(variants: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For each variant, its values of the settings that differ between variants. A long value becomes a number."""
    flats = list(map(flat, variants))
    found = [{} for _ in variants]
    for name in dict.fromkeys(itertools.chain(*flats)):
        texts = [json.dumps(each.get(name), ensure_ascii=False) for each in flats]
        numbers = {text: i for i, text in enumerate(dict.fromkeys(texts))}
        if len(numbers) < 2:
            continue
        for own, settings, text in zip(found, flats, texts, strict=True):
            value = settings.get(name)
            if isinstance(value, list | dict):
                own[name] = text if len(text) < LONG_TEXT else f"#{numbers[text]}"
            elif value is not None:
                own[name] = value
    return found


def labels(names: Sequence[str], variants: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each variant's name, followed by the settings that distinguish it from other variants of that name."""
    found = list(names)
    for name in set(names):
        same = [i for i, each in enumerate(names) if each == name]
        for i, own in zip(same, varying([variants[i] for i in same]), strict=True):
            settings = (f"{key.removeprefix('simulate.')}={value}" for key, value in own.items())
            found[i] = ", ".join(filter(None, [name, *settings])) or DEFAULT
    return found
