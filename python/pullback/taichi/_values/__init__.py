"""Scalars, matrices and structs with their types, in Python and in kernels. It builds on `_base`."""
