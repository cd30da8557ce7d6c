"""The built-in models and their parts, by the names that saved files use."""

from latentkit.core.latent_model import LatentVariableModel
from latentkit.core.module import Module
from latentkit.families.bernoulli import Bernoulli
from latentkit.families.categorical import Categorical
from latentkit.families.factor_analyser import FactorAnalyser
from latentkit.families.gamma import Gamma
from latentkit.families.gaussian.family import Gaussian
from latentkit.families.independent import Independent
from latentkit.families.nested import MixtureFamily
from latentkit.families.poisson import Poisson
from latentkit.families.regression.generalised import LogisticRegression, PoissonRegression
from latentkit.families.regression.linear import LinearRegression
from latentkit.families.regression.networks import NetworkRegression
from latentkit.families.student_t import StudentT
from latentkit.families.von_mises import VonMises
from latentkit.latent.gated import GatedProportions
from latentkit.latent.gates import SoftmaxGate
from latentkit.latent.markov.chain import MarkovChain
from latentkit.latent.markov.gated import GatedMarkovChain
from latentkit.latent.network_gate import NetworkGate
from latentkit.latent.proportions import Proportions
from latentkit.models.experts import MixtureOfExperts
from latentkit.models.factors import FactorAnalysis
from latentkit.models.hmm import HMM
from latentkit.models.kmeans import KMeans, SoftKMeans
from latentkit.models.mixture import GaussianMixture, Mixture
from latentkit.models.noise import MixtureWithNoise

_CLASSES = (
    *(LatentVariableModel, Mixture, GaussianMixture, MixtureWithNoise, KMeans, SoftKMeans),
    *(MixtureOfExperts, HMM, FactorAnalysis),
    *(Proportions, GatedProportions, MarkovChain, GatedMarkovChain, SoftmaxGate, NetworkGate),
    *(Gaussian, StudentT, Poisson, Bernoulli, Categorical, Gamma, VonMises, FactorAnalyser, Independent, MixtureFamily),
    *(LinearRegression, LogisticRegression, PoissonRegression, NetworkRegression),
)
BUILT_IN: dict[str, type[Module]] = {each.__name__: each for each in _CLASSES}
