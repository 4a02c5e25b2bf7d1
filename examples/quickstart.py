"""PCA of scikit-learn's handwritten digits (Alpaydin and Kaynak): a table and a picture."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits

import jaxpca


def main():
    x, digit = load_digits(return_X_y=True)
    pca, scores = jaxpca.fit_transform(x, 10)

    print(pca, "\n\ncomponent  variance   share  cumulative")
    fractions = pca.explained_variance_ratio
    for i, row in enumerate(
        zip(pca.explained_variance, fractions, fractions.cumsum(), strict=True)
    ):
        print("{:9d}  {:8.2f}  {:6.1%}  {:10.1%}".format(i + 1, *row))

    figure = plt.figure(figsize=(10, 4.4), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(1.15, 1))
    axes = left.subplots()
    for label in range(10):
        axes.scatter(*scores[digit == label, :2].T, s=8, label=str(label))
    axes.set(xlabel=f"PC 1 ({fractions[0]:.1%})", ylabel=f"PC 2 ({fractions[1]:.1%})")
    axes.legend(title="digit", loc="center left", bbox_to_anchor=(1, 0.5), markerscale=2)
    for i, axes in enumerate(right.subplots(2, 3).flat):
        axes.imshow(pca.components[i].reshape(8, 8), cmap="RdBu_r", vmin=-0.4, vmax=0.4)
        axes.set(title=f"PC {i + 1}", xticks=[], yticks=[])
    figure.savefig("quickstart.png", dpi=110)
    plt.close(figure)
    print("\nSaved quickstart.png")
    return fractions


if __name__ == "__main__":
    main()
