"""Run outside the checkout, with the wheel and no extra installed."""

from importlib.resources import files

import jax

import jaxpca

assert "site-packages" in jaxpca.__file__
assert files("jaxpca").joinpath("py.typed").is_file()
print(jax.__version__, jaxpca.fit(jax.random.normal(jax.random.key(0), (50, 4)), 2))

for extra in "equinox", "nnx", "plot", "sklearn":
    try:
        getattr(jaxpca, extra)
    except ModuleNotFoundError as error:
        assert f"jaxpca[{extra}]" in str(error)
    else:
        raise AssertionError(f"jaxpca.{extra} was imported without its extra")
