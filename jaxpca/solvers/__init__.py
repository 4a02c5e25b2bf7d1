"""The routes from data to its leading directions. Each is a frozen, hashable setting."""

from jaxpca.solvers.auto import Auto
from jaxpca.solvers.base import Solver
from jaxpca.solvers.block_lanczos import Krylov
from jaxpca.solvers.cross_product import Covariance, Gram
from jaxpca.solvers.description import describe_plan
from jaxpca.solvers.randomized import Randomized
from jaxpca.solvers.svd import SVD

__all__ = ["SVD", "Auto", "Covariance", "Gram", "Krylov", "Randomized", "Solver", "describe_plan"]
