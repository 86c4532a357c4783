"""Models with no time: PCA, mixtures, Gaussian tools and the classical estimators."""

from jaxfilter.learning.encoding import register
from jaxfilter.static.binomial_mixture import BinomialMixture
from jaxfilter.static.estimate import Estimate
from jaxfilter.static.estimators import SampledEstimate
from jaxfilter.static.gaussian_mixture import GaussianMixture
from jaxfilter.static.pca import PCA
from jaxfilter.static.probabilistic_pca import ProbabilisticPCA

register(PCA, ProbabilisticPCA, GaussianMixture, BinomialMixture, Estimate, SampledEstimate)
