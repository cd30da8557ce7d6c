"""The contents of a config, after its sweeps have been expanded."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, Literal

from latentkit.data.files.options import ReadOptions
from latentkit.experiment.sweeps import single

Spec = dict[str, Any]  # the name and the arguments of a model, a family, a gate or an algorithm
Errors = Literal["information", "sandwich", "bootstrap", "parametric"]


class _Strict:
    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "strict": True}


@dataclass(frozen=True)
class Simulation(_Strict):
    """The `[data.simulate]` table."""

    model: Spec
    estimates: dict[str, Any]
    n: int
    sequences: int | None = None
    columns: list[str] | None = None
    inputs: dict[str, Any] | None = None
    seed: int | None = None


@dataclass(frozen=True)
class Data(_Strict):
    """One variant of the `[data]` table."""

    name: str | None = None
    file: str | None = None
    simulate: Simulation | None = None
    columns: list[str] | None = None
    covariates: list[str] | None = None
    extras: dict[str, str] | None = None
    groups: str | None = None
    lengths: list[int] | None = None
    weights: str | None = None
    survey_weights: str | None = None
    labels: str | None = None
    truth: str | None = None
    standardise: bool | None = None
    n_obs: int | None = None
    stream: bool | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    thousands: str | None = None
    missing: list[str | int | float] | None = None
    encoding: str | None = None
    skip: int | None = None
    footer: int | None = None
    header: bool | None = None
    header_rows: int | None = None
    quotes: bool | None = None
    sheet: str | None = None
    text: list[str] | None = None
    keep_order: bool | None = None
    keep_codes: bool | None = None

    @property
    def reading(self) -> dict[str, Any]:
        """The keywords for `read_table`."""
        names = (option.name for option in fields(ReadOptions))
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass(frozen=True)
class Settings(_Strict):
    """One variant of the `[fit]` table, whose keys are keywords of `fit`."""

    name: str | None = None
    algorithm: Spec | str = "Squarem"
    init: str | dict[str, Any] | None = None
    fixed: dict[str, Any] | None = None
    prior: bool | dict[str, Any] | None = None
    n_starts: int | None = None
    max_passes: int = 10_000
    tol: float | None = None
    dtype: Literal["float64", "float32"] = "float64"


@dataclass(frozen=True)
class Config(_Strict):
    data: list[Data]
    models: list[Spec] = field(default_factory=list)
    baselines: list[Spec] = field(default_factory=list)
    fit: list[Settings] = field(default_factory=lambda: [Settings()])
    seeds: list[int] = field(default_factory=lambda: [0])
    criteria: list[str] = field(default_factory=lambda: ["bic"])
    search: Literal["all", "leaders"] = "all"
    title: str = "Experiment"
    description: str = ""
    errors: Errors | None = None
    root: str = "."  # the folder that paths are relative to

    def written(self) -> dict[str, Any]:
        """The config in the form in which it is written as TOML, without the root."""
        given = {name: value for name, value in asdict(self).items() if value and name != "root"}
        return {name: list(map(single, v)) if isinstance(v, list) else v for name, v in given.items()}
