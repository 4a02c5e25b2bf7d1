"""PCA as layers of a neural network, for any framework."""

from jaxpca.layers._whitening import Whitening, WhiteningState

__all__ = ["Whitening", "WhiteningState"]
