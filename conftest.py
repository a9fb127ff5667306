import pytest


@pytest.fixture(autouse=True, scope="session")
def _no_kernel_cache():
    """Tests compile afresh, and leave nothing in the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PULLBACK_CACHE_DIR", "")
        yield
