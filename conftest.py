"""Settings shared by the tests and the docstring examples."""

import gc
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from jaxpca._backends.compilation import release_programs
from jaxpca._backends.dispatch import BACKENDS
from jaxpca._inputs import conversion

# The workers fill the cores, so dividing one compilation among threads only adds work.
flags = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):
    # The older emitters compile two to three times as fast. Later versions lack the flag.
    flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join(flags).strip()


def pytest_addoption(parser):
    parser.addoption("--backend", choices=list(BACKENDS), help="run that platform's plans on a CPU")


def pytest_configure(config):
    BACKENDS["cpu"] = BACKENDS[config.getoption("--backend") or "cpu"]
    # Tracing allocates millions of objects, and records a traceback for each operation.
    gc.set_threshold(100_000)
    jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jaxpca=jaxpca)


@pytest.fixture
def strict():
    """Refuse implicit promotion of rank and of dtype."""
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(params=["numpy", "compiled"])
def each_execution(request, monkeypatch):
    """Run once with NumPy input left to NumPy, and once with it compiled for."""
    if request.param == "compiled":
        monkeypatch.setattr(conversion, "should_use_numpy", lambda x: False)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def saves_a_picture(tmp_path, monkeypatch):
    """Run in an empty directory, which must receive one figure with data on all its axes."""
    from matplotlib.figure import Figure

    figures, savefig = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda f, *a, **k: figures.append(f) or savefig(f, *a, **k)
    )
    monkeypatch.chdir(tmp_path)
    yield
    assert len(list(tmp_path.glob("*.png"))) == len(figures) == 1
    assert figures[0].axes
    for axes in figures[0].axes:
        assert axes.has_data() and np.isfinite(axes.dataLim.get_points()).all()


@pytest.fixture(autouse=True, scope="module")
def _choose_optimization(request):
    """Most of the tests' time is compiling, so only those of accuracy and gradients optimize."""
    is_optimized = request.path.stem in ("test_accuracy", "test_derivatives", "test_small_gaps")
    jax.config.update("jax_disable_most_optimizations", not is_optimized)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    release_programs()
    jax.clear_caches()
