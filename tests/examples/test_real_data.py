"""The examples of faces, yield curves, gene expression, activations and gradients."""

import numpy as np
import pytest

from examples import eigenfaces, gene_expression, language_model, low_rank_gradients, yield_curves
from tests.reference import compute_reference

pytestmark = pytest.mark.usefixtures("saves_a_picture")


def test_eigenface_projection_halves_noise():
    result = eigenfaces.main()
    assert result["denoised"] < 0.55 * result["noisy"]


def test_yield_components_are_level_slope_and_curvature():
    result = yield_curves.main()
    np.testing.assert_allclose(result["shares"], [0.8540, 0.0970, 0.0290], atol=1e-4)
    assert result["crossings"].tolist() == [0, 1, 2]


def test_gene_expression_has_few_significant_components():
    choices = gene_expression.main(n_genes=1000, n_permutations=10)
    assert 3 <= choices["parallel analysis"] < choices["90% of the variance"] < 64


def test_activation_analysis_ignores_padding():
    rng, width = np.random.default_rng(0), language_model.HEAD_WIDTH
    shapes = {"wte": (50, width), "wpe": (8, width), "h.0.ln_1": (width,), "h.0.ln_2": (width,)}
    shapes |= {f"h.0.{name}": (width, width) for name in ("attn.c_proj", "mlp.c_fc", "mlp.c_proj")}
    shapes["h.0.attn.c_attn"] = width, 3 * width
    weights = {
        f"{name}.weight": rng.normal(size=shape).astype("f4") for name, shape in shapes.items()
    }
    weights |= {f"{name}.bias": np.ones(shape[-1], "f4") for name, shape in shapes.items()}
    tokens, mask = rng.integers(50, size=(30, 8)), np.arange(8) < rng.integers(2, 9, size=(30, 1))
    fractions, cosines = language_model.main(lambda: (weights, tokens, mask))
    for x, result in zip(
        np.asarray(language_model.compute_activations(weights, tokens)), fractions, strict=True
    ):
        variances = compute_reference(x[mask]).deviations ** 2
        np.testing.assert_allclose(result, variances[:3] / variances.sum(), rtol=1e-4)
    assert cosines[-1, 2] < cosines[-1, 0] / 10


def test_warm_start_training_matches_full_svd_accuracy():
    warm, full = low_rank_gradients.main(hidden_count=48, step_count=100)
    assert warm > max(full - 0.02, 0.85)
