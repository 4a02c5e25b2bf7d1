"""PCA of each layer of DistilGPT2's activations, without padding or the top components.

It needs `pip install huggingface_hub safetensors 'tokenizers>=1'`, and downloads 350 MB once. The
model is Hugging Face's (Apache 2.0), and the sentences are the summaries of NumPy's docstrings.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxpca

MODEL, HEAD_WIDTH, MAX_LENGTH, REMOVED_COUNT = "distilbert/distilgpt2", 64, 24, 3


def download_inputs():
    """The weights, the `(batch, length)` tokens, and the mask that is false for padding."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    paragraphs = (
        p for name in dir(np) for p in (getattr(np, name).__doc__ or "").split("\n\n")[:2]
    )
    sentences = sorted({" ".join(p.split()) for p in paragraphs if p.strip().endswith(".")})
    sequences = [list(tokenizer.encode(sentence).ids)[:MAX_LENGTH] for sentence in sentences[::2]]
    tokens = np.array([ids + [0] * (MAX_LENGTH - len(ids)) for ids in sequences])
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name.removeprefix("transformer."): array for name, array in weights.items()}
    return weights, tokens, np.arange(MAX_LENGTH) < np.array([[len(ids)] for ids in sequences])


@jax.jit
def compute_activations(weights, tokens):
    """GPT-2's residual stream around each layer: `(layers, batch, length, d)`."""

    def apply_dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normalize(name, x):
        return jax.nn.standardize(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    activations = [weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]]
    while f"{(layer := f'h.{len(activations) - 1}')}.ln_1.weight" in weights:
        x = activations[-1]
        heads = apply_dense(f"{layer}.attn.c_attn", normalize(f"{layer}.ln_1", x))
        heads = jnp.split(heads.reshape(*tokens.shape, -1, HEAD_WIDTH), 3, axis=2)
        attended = jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
        x += apply_dense(f"{layer}.attn.c_proj", attended)
        hidden = jax.nn.gelu(apply_dense(f"{layer}.mlp.c_fc", normalize(f"{layer}.ln_2", x)))
        activations.append(x + apply_dense(f"{layer}.mlp.c_proj", hidden))
    return jnp.stack(activations)


def compute_mean_cosine(x, mask):
    """The mean cosine between two tokens, which is 0 if their directions are isotropic."""
    directions = x / jnp.linalg.norm(x, axis=-1, keepdims=True)
    return (directions.mean((0, 1), where=mask[..., None]) ** 2).sum()


@jax.jit
def analyze_layer(x, mask):
    pca = jaxpca.fit(x, REMOVED_COUNT, sample_axes=(0, 1), weights=mask)
    versions = x, x - pca.mean, jaxpca.remove_components(pca, x) - pca.mean
    return pca.explained_variance_ratio, jnp.array([compute_mean_cosine(v, mask) for v in versions])


def main(load_inputs=download_inputs):
    weights, tokens, mask = load_inputs()
    layers = [analyze_layer(x, mask) for x in compute_activations(weights, tokens)]
    fractions, cosines = map(np.array, zip(*layers, strict=True))
    print(f"{mask.sum():,} tokens, and {1 - mask.mean():.0%} of the positions are padding")
    print("layer  top variance  mean cosine: raw, centered, without the top components")
    for index, (fraction, cosine) in enumerate(zip(fractions, cosines, strict=True)):
        print(f"{index:5}  {fraction.sum():12.1%}  {cosine.round(3)}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    names = [f"PC{index + 1}" for index in range(REMOVED_COUNT)]
    left.stackplot(range(len(layers)), fractions.T, labels=names)
    left.set(xlabel="layer", ylabel="fraction of the variance", ylim=(0, 1))
    right.plot(cosines, "o-", label=["raw", "centered", f"centered, top {REMOVED_COUNT} removed"])
    right.set(xlabel="layer", ylabel="mean cosine between tokens")
    left.legend(loc="lower center")
    right.legend()
    figure.savefig("language_model.png")
    plt.close(figure)
    return fractions, cosines


if __name__ == "__main__":
    main()
