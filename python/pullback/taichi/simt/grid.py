"""All the threads of a parallel loop."""


def memfence() -> None:
    """Does nothing. A block sees its own writes in order, and must not wait for those of another."""
