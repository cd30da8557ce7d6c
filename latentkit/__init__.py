"""One EM engine in JAX for latent-variable models.

Names load on first use, so that importing the package, or asking the command line for help, does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from latentkit import forking as forking  # it must see a fork that comes before any other name is used

__version__ = "0.1.0"

if TYPE_CHECKING:
    from latentkit import testing as testing
    from latentkit.data.files.reader import read_table as read_table
    from latentkit.data.moments import Covariance as Covariance
    from latentkit.engine.algorithms import EM as EM
    from latentkit.engine.algorithms import Algorithm as Algorithm
    from latentkit.engine.algorithms import AnnealedEM as AnnealedEM
    from latentkit.engine.algorithms import HardEM as HardEM
    from latentkit.engine.algorithms import Squarem as Squarem
    from latentkit.engine.algorithms import StochasticEM as StochasticEM
    from latentkit.engine.batch import Batch as Batch
    from latentkit.engine.contract import Family as Family
    from latentkit.engine.contract import Model as Model
    from latentkit.engine.contract import Moments as Moments
    from latentkit.engine.contract import Units as Units
    from latentkit.engine.online import OnlineEM as OnlineEM
    from latentkit.engine.solving import solve as solve
    from latentkit.experiment.reproducing import reproduce as reproduce
    from latentkit.experiment.results import Run as Run
    from latentkit.experiment.results import open_run as open_run
    from latentkit.experiment.running import run as run
    from latentkit.families.bernoulli import Bernoulli as Bernoulli
    from latentkit.families.categorical import Categorical as Categorical
    from latentkit.families.distribution import Distribution as Distribution
    from latentkit.families.factor_analyser import FactorAnalyser as FactorAnalyser
    from latentkit.families.gamma import Gamma as Gamma
    from latentkit.families.gaussian import COVARIANCES as COVARIANCES
    from latentkit.families.gaussian import Gaussian as Gaussian
    from latentkit.families.independent import Independent as Independent
    from latentkit.families.nested import MixtureFamily as MixtureFamily
    from latentkit.families.poisson import Poisson as Poisson
    from latentkit.families.regression.gates import SoftmaxGate as SoftmaxGate
    from latentkit.families.regression.generalised import LogisticRegression as LogisticRegression
    from latentkit.families.regression.generalised import PoissonRegression as PoissonRegression
    from latentkit.families.regression.linear import LinearRegression as LinearRegression
    from latentkit.families.regression.networks import NetworkGate as NetworkGate
    from latentkit.families.regression.networks import NetworkRegression as NetworkRegression
    from latentkit.families.student_t import StudentT as StudentT
    from latentkit.families.von_mises import VonMises as VonMises
    from latentkit.fitting import FitWarning as FitWarning
    from latentkit.fitting import fit as fit
    from latentkit.fitting import steps as steps
    from latentkit.models.experts import MixtureOfExperts as MixtureOfExperts
    from latentkit.models.factors import FactorAnalysis as FactorAnalysis
    from latentkit.models.hmm import HMM as HMM
    from latentkit.models.kmeans import KMeans as KMeans
    from latentkit.models.kmeans import SoftKMeans as SoftKMeans
    from latentkit.models.mixture import GaussianMixture as GaussianMixture
    from latentkit.models.mixture import Mixture as Mixture
    from latentkit.models.noise import MixtureWithNoise as MixtureWithNoise
    from latentkit.prior import Prior as Prior
    from latentkit.result import Fit as Fit
    from latentkit.result import from_estimates as from_estimates
    from latentkit.saving import load as load
    from latentkit.selection.ranking import Selection as Selection
    from latentkit.selection.select import select as select
    from latentkit.selection.silhouette import mean_silhouette as mean_silhouette
    from latentkit.selection.silhouette import silhouette as silhouette
    from latentkit.streams.readers import scan as scan
    from latentkit.uncertainty.ratio import likelihood_ratio_test as likelihood_ratio_test

_MODULES = {
    "data.files.reader": ["read_table"],
    "data.moments": ["Covariance"],
    "engine.algorithms": ["EM", "Algorithm", "AnnealedEM", "HardEM", "Squarem", "StochasticEM"],
    "engine.batch": ["Batch"],
    "engine.contract": ["Family", "Model", "Moments", "Units"],
    "engine.online": ["OnlineEM"],
    "engine.solving": ["solve"],
    "experiment.reproducing": ["reproduce"],
    "experiment.results": ["Run", "open_run"],
    "experiment.running": ["run"],
    "families.bernoulli": ["Bernoulli"],
    "families.categorical": ["Categorical"],
    "families.distribution": ["Distribution"],
    "families.factor_analyser": ["FactorAnalyser"],
    "families.gamma": ["Gamma"],
    "families.gaussian": ["COVARIANCES", "Gaussian"],
    "families.independent": ["Independent"],
    "families.nested": ["MixtureFamily"],
    "families.poisson": ["Poisson"],
    "families.regression.gates": ["SoftmaxGate"],
    "families.regression.generalised": ["LogisticRegression", "PoissonRegression"],
    "families.regression.linear": ["LinearRegression"],
    "families.regression.networks": ["NetworkGate", "NetworkRegression"],
    "families.student_t": ["StudentT"],
    "families.von_mises": ["VonMises"],
    "fitting": ["FitWarning", "fit", "steps"],
    "models.experts": ["MixtureOfExperts"],
    "models.factors": ["FactorAnalysis"],
    "models.hmm": ["HMM"],
    "models.kmeans": ["KMeans", "SoftKMeans"],
    "models.mixture": ["GaussianMixture", "Mixture"],
    "models.noise": ["MixtureWithNoise"],
    "prior": ["Prior"],
    "result": ["Fit", "from_estimates"],
    "saving": ["load"],
    "selection.ranking": ["Selection"],
    "selection.select": ["select"],
    "selection.silhouette": ["mean_silhouette", "silhouette"],
    "streams.readers": ["scan"],
    "uncertainty.ratio": ["likelihood_ratio_test"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("latentkit.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'latentkit' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"latentkit.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__", "testing"]
