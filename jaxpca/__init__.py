"""Principal component analysis as pure, jit-compiled, differentiable JAX functions."""

import importlib
from types import ModuleType

from jaxpca import kernel, layers, select, solvers, stream
from jaxpca._core.result import PCA, check, truncate
from jaxpca._core.signs import align, fix_signs
from jaxpca._estimators.complete_data import fit, fit_transform
from jaxpca._estimators.given_components import build_pca
from jaxpca._estimators.imputation import impute
from jaxpca._estimators.missing_values import fit_missing
from jaxpca._estimators.outliers import fit_robust
from jaxpca._estimators.tsne import tsne_init
from jaxpca._saving import load, save
from jaxpca._stored_names import register_stored_names
from jaxpca._transforms.diagnostics import hotelling_t2, log_likelihood
from jaxpca._transforms.preprocessing import center, standardize
from jaxpca._transforms.projection import (
    inverse_transform,
    reconstruct,
    reconstruction_error,
    remove_components,
    transform,
)
from jaxpca._transforms.rotation import rotate_varimax
from jaxpca._transforms.truncated_svd import sketch, svd
from jaxpca._transforms.whitening import unwhiten, whiten, zca
from jaxpca.stream import fit_batches

__version__ = "0.1.0"

__all__ = [
    "PCA",
    "align",
    "build_pca",
    "center",
    "check",
    "fit",
    "fit_batches",
    "fit_missing",
    "fit_robust",
    "fit_transform",
    "fix_signs",
    "hotelling_t2",
    "impute",
    "inverse_transform",
    "kernel",
    "layers",
    "load",
    "log_likelihood",
    "reconstruct",
    "reconstruction_error",
    "remove_components",
    "rotate_varimax",
    "save",
    "select",
    "sketch",
    "solvers",
    "standardize",
    "stream",
    "svd",
    "transform",
    "truncate",
    "tsne_init",
    "unwhiten",
    "whiten",
    "zca",
]

register_stored_names()


def __getattr__(name: str) -> ModuleType:
    """Import the modules that need an optional dependency on first use."""
    if name in ("equinox", "linen", "nnx", "plot", "sklearn"):
        return importlib.import_module(f"jaxpca.{name}")
    raise AttributeError(f"module 'jaxpca' has no attribute {name!r}")
