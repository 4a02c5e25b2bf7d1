"""Eigenfaces, and denoising of held-out faces.

The data is scikit-image's subset of Labeled Faces in the Wild (Huang, Ramesh, Berg and
Learned-Miller, 2007): 100 faces of 25 × 25 pixels.
"""

import matplotlib.pyplot as plt
import numpy as np
from skimage.data import lfw_subset

import jaxpca


def main(n_components=40, noise=0.25):
    faces = lfw_subset()[:100].reshape(100, -1)
    train_faces, test_faces = faces[:90], faces[90:]
    pca = jaxpca.fit(train_faces, n_components)

    # Most of the noise lies outside the subspace of faces, so projecting removes it.
    noisy = test_faces + noise * np.random.default_rng(0).standard_normal(test_faces.shape)
    denoised = np.asarray(jaxpca.reconstruct(pca, noisy))
    before, after = (np.sqrt(np.mean((x - test_faces) ** 2)) for x in (noisy, denoised))
    explained = float(pca.explained_variance_ratio.sum())
    print(f"{n_components} eigenfaces explain {explained:.0%} of the variance")
    print(f"Error of a pixel: {before:.3f} noisy, {after:.3f} denoised")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 5), layout="constrained")
    jaxpca.plot.components(pca, image_shape=(25, 25), ax=left).set_title("Eigenfaces")
    rows = [np.hstack(x[:4].reshape(-1, 25, 25)) for x in (test_faces, noisy, denoised)]
    right.imshow(np.vstack(rows), cmap="gray", vmin=0, vmax=1)
    right.set(title="Unseen faces", xticks=[])
    right.set_yticks([12, 37, 62], ["original", "noisy", "denoised"])
    figure.savefig("eigenfaces.png")
    plt.close(figure)
    return {"explained": explained, "noisy": before, "denoised": after}


if __name__ == "__main__":
    main()
