"""The manifest, which records what a run depended on, and the differences between two manifests."""

import functools
import hashlib
import json
import platform
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from latentkit._util.threads import N_THREADS
from latentkit._util.version import VERSION
from latentkit.experiment.plan import Plan

FORMAT = 1
MANIFEST, CONFIG = "manifest.json", "config.toml"
Manifest = dict[str, Any]
_REQUIRED = {"finished", "n_fits", "config_sha256", "data", "plug_ins", "platform"}


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def settings(config: dict[str, Any]) -> dict[str, Any]:
    """The keys of a config that affect the results."""
    return {name: value for name, value in config.items() if name not in ("root", "title", "description")}


@functools.cache
def _source_hash() -> str:
    """A hash of latentkit's own code, which can change while the version number stays the same."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def describe(plan: Plan) -> Manifest:
    """The manifest of a run that is about to start."""
    config = plan.config
    packages = ["jax", "jaxlib", "equinox", "optax", "numpy", "scipy", "pandas"]
    if plan.baselines and "sklearn" in sys.modules:
        packages.append("scikit-learn")
    versions = {"latentkit": VERSION, "latentkit_source": _source_hash(), "python": platform.python_version()}
    data = zip(plan.data_names, plan.sources, strict=True)
    return {
        "format": FORMAT,
        "finished": False,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "n_fits": plan.size,
        "files": {},  # the SHA-256 of each file that the run has written
        "seeds": config.seeds,
        "config_sha256": fingerprint(settings(config.written())),
        "data": {name: source.record(config.seeds) for name, source in data},
        "plug_ins": plan.registry.hashes,
        "versions": versions | {name: _version(name) for name in packages},
        "platform": {
            "system": platform.platform(),
            "device": jax.devices()[0].device_kind,
            "threads": N_THREADS,
            "host": fingerprint(platform.node())[:12],  # tells machines apart without naming them
        },
    }


_version = functools.cache(metadata.version)


def read(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not the folder of a run: it has no {MANIFEST}.")
    try:
        manifest = json.loads(path.read_bytes())
        newer = manifest["format"] > FORMAT
        version = manifest["versions"]["latentkit"]
        if not newer and (lacking := _REQUIRED - manifest.keys()):
            raise KeyError(*lacking)
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is not the manifest of a latentkit run, or it is damaged ({error!r}).") from None
    if newer:
        raise ValueError(
            f"{folder} has format {manifest['format']}, written by latentkit {version}, and latentkit "
            f"{VERSION} reads formats up to {FORMAT}. Upgrade latentkit."
        )
    return manifest


def file_hashes(manifest: Manifest) -> dict[str, str]:
    """The hash of each data file and each plug-in, by its path."""
    return {each["file"]: each["sha256"] for each in manifest["data"].values() if each["file"]} | manifest["plug_ins"]


def file_change(name: str, was: str, now: str) -> str:
    return f"{name} has changed: its SHA-256 was {was[:12]} and is {now[:12]}"


def changes_in(old: Manifest, new: Manifest, *names: str) -> list[str]:
    return [change for name in names for change in differences(old[name], new[name], name)]


def differences(old: Any, new: Any, where: str = "") -> Iterator[str]:
    """Yield a phrase for each place in which two nested records differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from differences(old.get(name), new.get(name), f"{where}.{name}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and old != new and isinstance((old or new)[0], dict):
        if len(old) != len(new):
            yield f"{where} had {len(old)} variants and has {len(new)}"
        else:
            for pair in zip(old, new, strict=True):
                yield from differences(*pair, where)
    elif old != new:
        was, now = ("not set" if value is None else str(value)[:60] for value in (old, new))
        yield f"{where} was {was} and is {now}"
