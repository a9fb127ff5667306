import gc

import pytest
from support import ENGINES, use_engine

import pullback.taichi as ti


@pytest.fixture(params=ENGINES)
def engine(request, monkeypatch):
    """Runs a test in double precision on the interpreter and on machine code of each width."""
    use_engine(monkeypatch, request.param)
    ti.init(default_fp=ti.f64)
    yield request.param
    ti.reset()


@pytest.fixture(params=[True, False], ids=["retained", "on_entry"])
def retain_grad(request):
    return request.param


@pytest.fixture
def interpreter(monkeypatch):
    """For a test of the front end alone, which needs no machine code."""
    use_engine(monkeypatch, "interpreter")
    ti.init()
    yield
    ti.reset()


@pytest.fixture
def machine_code():
    ti.init(default_fp=ti.f64)
    yield
    ti.reset()


@pytest.fixture(params=["x64", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda":
        use_engine(monkeypatch, "cuda")
    ti.init(default_fp=ti.f64)
    yield
    ti.reset()


@pytest.fixture
def gpu(request, monkeypatch):
    """Also makes every later `ti.init` choose the GPU."""
    # Freeing what earlier tests left would show in the driver's counters.
    if request.node.get_closest_marker("simulated"):
        gc.collect()
    use_engine(monkeypatch, "cuda")
    ti.init(default_fp=ti.f64)
    yield
    ti.reset()


@pytest.fixture(autouse=True)
def _default_environment(monkeypatch):
    monkeypatch.delenv("PULLBACK_RETAIN_GRAD", raising=False)
    monkeypatch.delenv("PULLBACK_INFER_GRAD", raising=False)
