"""The operators on NumPy arrays, one module for each family. They only name and document the C++ functions."""
