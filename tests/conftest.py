import itertools

import pytest

from fastrl import _core


@pytest.fixture(autouse=True, scope="session")
def compile_cache(pytestconfig):
    """Keeps the user's cache clean, and lets a second run of the suite skip compiling."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTRL_CACHE_DIR", str(pytestconfig.cache.mkdir("compiled")))
        yield


@pytest.fixture
def train(tmp_path):
    """`fastrl.train` into a new folder: eagerly, with no preset and little evaluation."""
    import fastrl

    numbers = itertools.count()

    def train(algo, env, **settings):
        quick = {"compile": "off", "preset": "none", "eval_every": 0, "eval_episodes": 1}
        quick |= {"checkpoint_every": 0, "threads": 1, "out": tmp_path / f"run-{next(numbers)}"}
        return fastrl.train(algo, env, **quick | settings)

    return train


@pytest.fixture(params=_core.simd_variants())
def each_variant(request):
    """Repeats a test on every build of the kernels that this CPU can run."""
    before = _core.simd_variant()
    _core.use_simd_variant(request.param)
    yield
    _core.use_simd_variant(before)
