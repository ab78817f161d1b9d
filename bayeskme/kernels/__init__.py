"""Kernels, their algebra, explicit features and the default choice."""

from bayeskme.kernels.base import Kernel, OnColumns, Product, Scaled, Sum, Transformed
from bayeskme.kernels.categorical import Categorical
from bayeskme.kernels.custom import Custom
from bayeskme.kernels.default import default_kernel
from bayeskme.kernels.dot import ExponentialDot, Linear, Polynomial
from bayeskme.kernels.features import fourier_features, polynomial_features
from bayeskme.kernels.radial import Gaussian, InverseMultiquadric, Laplace, Matern, Radial

__all__ = [
    "Categorical",
    "Custom",
    "ExponentialDot",
    "Gaussian",
    "InverseMultiquadric",
    "Kernel",
    "Laplace",
    "Linear",
    "Matern",
    "OnColumns",
    "Polynomial",
    "Product",
    "Radial",
    "Scaled",
    "Sum",
    "Transformed",
    "default_kernel",
    "fourier_features",
    "polynomial_features",
]
