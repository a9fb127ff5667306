"""Launches as pure functions of tensors, for PyTorch's transforms and for second derivatives."""
