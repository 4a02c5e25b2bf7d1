"""All that depends on the hardware: kernels, block sizes, precision and the choice of method."""
