"""Translates kernels from their text to the compiler's IR, and launches them. It builds on `_fields`."""
