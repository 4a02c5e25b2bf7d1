"""Use every extra once, or with --print-lower-bounds print their oldest allowed versions."""

import sys
import tomllib
from pathlib import Path

# JAX itself requires the SciPy of the extra `sparse`, which in turn bounds NumPy.
EXTRAS = "equinox", "nnx", "plot", "progress", "sklearn"


def print_lower_bounds():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    for extra in EXTRAS:
        for requirement in project["project"]["optional-dependencies"][extra]:
            print(requirement.replace(">=", "==", 1))


def run_extras():
    import equinox
    import numpy as np
    import scipy.sparse

    import jaxpca

    x = np.random.default_rng(0).standard_normal((50, 4)).astype(np.float32)
    pca = jaxpca.fit_batches([x], 2, progress=True)
    layer, state = equinox.nn.make_with_state(jaxpca.equinox.Projection)(pca)
    for scores in (
        layer(x, state)[0],
        jaxpca.nnx.Projection(pca)(x),
        jaxpca.sklearn.PCA(2).fit_transform(x, sample_weight=np.ones(50)),
        jaxpca.transform(pca, scipy.sparse.csr_array(x)),
    ):
        np.testing.assert_allclose(scores, jaxpca.transform(pca, x), atol=1e-4)
    jaxpca.plot.scree(pca).figure.canvas.draw()


if __name__ == "__main__":
    if "--print-lower-bounds" in sys.argv:
        print_lower_bounds()
    else:
        run_extras()
