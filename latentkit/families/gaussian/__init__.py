"""The Gaussian family and its 14 covariance structures."""

from latentkit.families.gaussian.family import Gaussian
from latentkit.families.gaussian.structures import COVARIANCES

__all__ = ["COVARIANCES", "Gaussian"]
