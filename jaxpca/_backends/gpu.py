"""NVIDIA and AMD GPUs: float64 for small problems, and as few waits for the host as possible."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
from jax import lax
from jax.typing import DTypeLike

from jaxpca._backends.accelerator import AcceleratorBackend, Rates

# Ampere is the first architecture with bfloat16 tensor cores.
_MIN_COMPUTE_CAPABILITY = 8


@dataclass(frozen=True)
class GpuBackend(AcceleratorBackend):
    has_float64: ClassVar[bool] = True
    has_costly_loops: ClassVar[bool] = True
    # Estimates for an H100, from its specification.
    rates: ClassVar[Rates] = Rates(
        byte=1 / 2.5e12,
        product=1 / 50e12,
        exact_product=1 / 25e12,
        narrow_product=1 / 18e12,
        eigh_row=12e-6,
        eigh_cube=1.2e-12,
        iteration_step=1e-3,
    )

    may_use_tensor_cores: bool = True

    def get_precision(self, dtype: DTypeLike) -> Any:
        if self.may_use_tensor_cores and _has_tensor_cores():
            return super().get_precision(dtype)
        return lax.Precision.HIGHEST


def _has_tensor_cores() -> bool:
    """A program that is exported from a host without a GPU assumes a recent one."""
    capability = getattr(jax.local_devices()[0], "compute_capability", _MIN_COMPUTE_CAPABILITY)
    major = str(capability).split(".")[0]  # an AMD device has a name here
    return major.isdigit() and int(major) >= _MIN_COMPUTE_CAPABILITY
