"""Simulations as JAX functions."""

try:
    import jax as _jax  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "jax":
        raise
    raise ModuleNotFoundError("pullback.jax needs JAX: pip install jax", name="jax") from None

from pullback.jax._differentiable import differentiable

__all__ = ["differentiable"]
