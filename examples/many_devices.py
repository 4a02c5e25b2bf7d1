"""PCA of image patches with the rows sharded over every device of this host.

It runs unchanged on CPUs, GPUs or TPUs. To try it on four CPU devices, set
JAX_NUM_CPU_DEVICES=4. The photograph is scikit-learn's sample, by danielbuechele (CC BY 2.0).
"""

import jax
import matplotlib.pyplot as plt
from jax.sharding import NamedSharding, PartitionSpec
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_sample_image

import jaxpca


def main(stride=1):
    gray = load_sample_image("china.jpg").mean(-1, dtype="float32")
    patches = sliding_window_view(gray, (8, 8))[::stride, ::stride].reshape(-1, 64)
    patches = patches[: len(patches) - len(patches) % jax.device_count()]

    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    x = jax.device_put(patches, NamedSharding(mesh, PartitionSpec("rows")))
    pca, scores = jaxpca.fit_transform(x, 16)
    print(f"{len(x)} patches on {mesh.size} × {jax.devices()[0].device_kind}: {pca}")
    print("the scores on each device:", scores.sharding.shard_shape(scores.shape))

    figure, axes = plt.subplots(2, 8, figsize=(10, 2.9), layout="constrained")
    for i, (ax, component) in enumerate(
        zip(axes.flat, jax.device_get(pca.components), strict=True)
    ):
        ax.imshow(component.reshape(8, 8), cmap="gray", vmin=-0.3, vmax=0.3)
        ax.set(title=f"PC {i + 1}", xticks=[], yticks=[])
    figure.savefig("many_devices.png", dpi=110)
    plt.close(figure)
    return patches, pca


if __name__ == "__main__":
    main()
