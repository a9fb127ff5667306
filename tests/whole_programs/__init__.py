"""Random programs that mix kernels with Python, NumPy and PyTorch, checked against finite differences."""
