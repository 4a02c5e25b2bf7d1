"""TPUs: no float64, so the exact method is QR and a refined SVD."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jax.typing import DTypeLike

from jaxpca._backends.accelerator import AcceleratorBackend, Rates


@dataclass(frozen=True)
class TpuBackend(AcceleratorBackend):
    # Estimates for a TPU v4, from its specification. Its `eigh` is an iteration of products.
    rates: ClassVar[Rates] = Rates(
        byte=1 / 1e12,
        product=1 / 20e12,
        exact_product=1 / 10e12,
        narrow_product=1 / 5e12,
        eigh_row=40e-6,
        eigh_cube=5e-12,
        iteration_step=5e-4,
    )

    def stops_early(self, dtype: DTypeLike) -> bool:
        """Its Jacobi iteration ends at 1e-6, also in the float64 that XLA emulates."""
        return dtype == np.float64
