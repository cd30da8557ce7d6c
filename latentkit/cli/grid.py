"""The candidate models that the command line's options describe, as a config would name them."""

import re
from dataclasses import dataclass
from typing import Any

from latentkit._util.checks import one_of, whole_number
from latentkit.core.latent_model import MAX_COMPONENTS
from latentkit.experiment.config import Spec
from latentkit.families.gaussian import COVARIANCES

FAMILIES = {
    "gaussian": "Gaussian",
    "student-t": "StudentT",
    "poisson": "Poisson",
    "bernoulli": "Bernoulli",
    "categorical": "Categorical",
    "gamma": "Gamma",
    "von-mises": "VonMises",
}
REGRESSIONS = {  # the families of a --target
    "gaussian": "LinearRegression",
    "poisson": "PoissonRegression",
    "bernoulli": "LogisticRegression",
    "categorical": "LogisticRegression",
}


@dataclass(frozen=True)
class Grid:
    model: str
    family: list[str]  # one name, or pairs such as "height+weight=gaussian"
    covariances: list[str]
    df: float | None = None
    left_to_right: bool = False
    stationary: bool = False
    stiffness: float | None = None
    regression: bool = False  # whether there is a --target
    lags: int = 0
    gate: tuple[str, ...] = ()  # the gate's covariates
    uses: tuple[str, ...] | None = None  # the experts' covariates, if they are named apart from the gate's
    noise: str | None = None
    rotation: str | None = None
    outliers: bool = False

    def __post_init__(self) -> None:
        names = {one_of("--family", pair.rpartition("=")[2], FAMILIES) for pair in self.family} or {"gaussian"}
        if len(self.family) > 1 and not all("=" in pair for pair in self.family):
            raise ValueError(
                "--family takes one family, or a pair for each column, such as age=gaussian sex=categorical."
            )
        has_family = self.model in ("mixture", "hmm", "experts")
        if self.model == "experts" and not self.regression:
            raise ValueError("--model experts needs --target, the column to predict.")
        # For each option: whether it was given, whether it applies, and where it would apply.
        needs = {
            "--family": (self.family, has_family, "--model mixture, hmm and experts"),
            "--covariance": (
                self.covariances,
                has_family and names & {"gaussian", "student-t"},
                "--model mixture, hmm and experts with a gaussian or student-t family",
            ),
            "--target": (
                self.regression,
                has_family and len(self.family) < 2 and names <= set(REGRESSIONS),
                f"--model mixture, hmm and experts with one family of {', '.join(REGRESSIONS)}",
            ),
            "--lags": (self.lags, self.regression and names == {"gaussian"}, "a gaussian --target"),
            "--gate": (self.gate, self.model in ("hmm", "experts"), "--model hmm and experts"),
            "--outliers": (self.outliers, self.model == "mixture", "--model mixture"),
            "--noise": (self.noise, self.model == "factor", "--model factor"),
            "--rotation": (self.rotation, self.model == "factor", "--model factor"),
            "--df": (self.df is not None, "student-t" in names, "--family student-t"),
            "--left-to-right": (self.left_to_right, self.model == "hmm", "--model hmm"),
            "--stationary": (self.stationary, self.model == "hmm", "--model hmm"),
            "--stiffness": (self.stiffness is not None, self.model == "soft-kmeans", "--model soft-kmeans"),
        }
        for option, (given, applies, where) in needs.items():
            if given and not applies:
                raise ValueError(f"{option} applies to {where}.")

    def models(self, components: str) -> list[Spec]:
        few = self.model in ("hmm", "experts", "factor") or self.regression
        counts = _counts(components or ("1:5" if few else "1:9"))
        return [_spec(**each, n_components=k) for k in counts for each in self._kinds()]

    def _kinds(self) -> list[Spec]:
        if self.model == "factor":
            return [{"name": "FactorAnalysis", "noise": self.noise, "rotation": self.rotation}]
        if self.model in ("kmeans", "soft-kmeans"):
            return [{"name": "KMeans" if self.model == "kmeans" else "SoftKMeans", "stiffness": self.stiffness}]
        gaussian = self.model == "mixture" and self.family in ([], ["gaussian"]) and not self.regression
        structures = self.covariances or (COVARIANCES if gaussian else ["full"])
        if gaussian and not self.outliers:
            return [{"name": "GaussianMixture", "covariance": each} for each in structures]
        families = list(map(self._family, structures))
        if self.model == "mixture":
            return [
                {"name": "MixtureWithNoise" if self.outliers else "Mixture", "family": family} for family in families
            ]
        gate = _spec("SoftmaxGate", uses=list(self.gate)) if self.gate else None
        if self.model == "experts":
            return [{"name": "MixtureOfExperts", "expert": family, "gate": gate} for family in families]
        chain = {"allowed": "left-to-right" if self.left_to_right else None, "gate": gate}
        chain["initial"] = "stationary" if self.stationary else None
        return [{"name": "HMM", "family": family, **chain} for family in families]

    def _family(self, covariance: str) -> Spec:
        def named(name: str) -> Spec:
            arguments: Spec = {"covariance": covariance} if name in ("gaussian", "student-t") else {}
            if self.regression:
                return _spec(
                    REGRESSIONS[name],
                    uses=None if self.uses is None else list(self.uses),
                    lags=self.lags or None,
                    **arguments,
                )
            return _spec(FAMILIES[name], df=self.df if name == "student-t" else None, **arguments)

        pairs = [pair.rpartition("=") for pair in self.family or ["gaussian"]]
        if not pairs[0][1]:
            return named(pairs[0][2])
        if len({columns for columns, _, _ in pairs}) < len(pairs):
            raise ValueError("--family names a column twice.")
        return _spec("Independent", families={columns: named(name) for columns, _, name in pairs})


def _spec(name: str, **arguments: Any) -> Spec:
    return {"name": name, **{key: value for key, value in arguments.items() if value is not None}}


def _counts(text: str) -> list[int]:
    counts: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)(?::(\d+))?\s*", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"--components takes a number, a range such as 1:9 or a list such as 2,4,8; got {text!r}.")
        first, last = (
            whole_number("--components", int(end), 1, MAX_COMPONENTS) for end in (match[1], match[2] or match[1])
        )
        counts.update(range(first, last + 1))
    return sorted(counts)
