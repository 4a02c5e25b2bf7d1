"""Kernel PCA: the principal components of rows in the feature space of a kernel."""

from jaxpca.kernel._fit import fit, fit_transform
from jaxpca.kernel._kernels import RBF, Cosine, Linear, Polynomial
from jaxpca.kernel._model import KernelPCA, transform

__all__ = [
    "RBF",
    "Cosine",
    "KernelPCA",
    "Linear",
    "Polynomial",
    "fit",
    "fit_transform",
    "transform",
]
