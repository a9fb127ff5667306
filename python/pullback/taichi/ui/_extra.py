"""Whether the packages of the extra `ui` are there. They are imported only once a frame is wanted."""

import importlib.util

from pullback._core import Error

_PACKAGES = "moderngl", "glfw", "slimgui"


def missing_packages() -> list[str]:
    return [name for name in _PACKAGES if importlib.util.find_spec(name) is None]


def check_ggui_availability() -> None:
    """Raises unless the packages that draw are installed."""
    if missing := missing_packages():
        raise Error(f"ti.ui needs {', '.join(missing)} to draw; pip install 'pullback[ui]'")
