"""Training data and assertions shared by the adapter tests."""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxpca

X, LABELS = load_digits(return_X_y=True)
X = X.astype(np.float32)
BATCHES = np.random.default_rng(0).integers(0, 1500, (150, 64))
# The large weight decay exposes any state that is incorrectly treated as a parameter.
OPTIMIZER = optax.adamw(2e-2, weight_decay=0.3)
PURE = jaxpca.layers.Whitening()


def fit_projection():
    return jaxpca.fit(X[:1500], 20, solver=jaxpca.solvers.Covariance())


def compute_cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def assert_learned(logits, pure_state):
    assert (logits.argmax(1) == LABELS[1500:]).mean() > 0.8
    # The total weight is a known sum, which decay or a lost update would change.
    weight = BATCHES.shape[1] * (0.9 ** np.arange(len(BATCHES))).sum()
    np.testing.assert_allclose(pure_state.statistics.weight.sum(), weight, rtol=1e-5)
