"""Latent semantic indexing of Python's own documentation, from a sparse TF-IDF matrix.

The texts are the docstrings of the standard library, by the Python Software Foundation.
"""

import importlib
import inspect

import matplotlib.pyplot as plt
import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

import jaxpca

MODULES = """math cmath statistics random fractions os shutil tempfile glob pathlib re string
textwrap difflib codecs time datetime calendar sched threading queue subprocess signal"""
QUERIES = ["remove a directory tree", "hyperbolic tangent", "wait for a lock"]


def collect_documents():
    """The name and docstring of each public function, class and method."""
    for module in map(importlib.import_module, MODULES.split()):
        for name, value in inspect.getmembers(module, callable):
            methods = vars(value).items() if inspect.isclass(value) else []
            for path, item in [(name, value), *((f"{name}.{m}", v) for m, v in methods)]:
                if callable(item) and item.__doc__ and "._" not in f".{path}":
                    yield f"{module.__name__}.{path}", item.__doc__


def main(n_components=100):
    names, texts = map(np.array, zip(*collect_documents(), strict=True))
    vectorizer = TfidfVectorizer(stop_words="english", sublinear_tf=True)
    counts = vectorizer.fit_transform(texts)
    pca, scores = jaxpca.fit_transform(counts, n_components, center=False)
    print(f"{counts.shape[0]} documents, {counts.shape[1]} words: {pca}")

    directions = np.asarray(scores) / (np.linalg.norm(scores, axis=1, keepdims=True) + 1e-9)
    queries = np.asarray(jaxpca.transform(pca, vectorizer.transform(QUERIES)))
    top_names = names[np.argsort(-queries @ directions.T)[:, :4]]
    for query, matches in zip(QUERIES, top_names, strict=True):
        print(f"{query!r}: {', '.join(matches)}")

    figure, axes = plt.subplots(1, 5, figsize=(12, 3), layout="constrained")
    for i, (ax, component) in enumerate(zip(axes, np.asarray(pca.components), strict=False)):
        top = np.argsort(abs(component))[-8:]
        ax.barh(vectorizer.get_feature_names_out()[top], component[top])
        ax.set_title(f"component {i + 1}")
    figure.savefig("semantic_search.png", dpi=110)
    plt.close(figure)
    return top_names


if __name__ == "__main__":
    main()
