"""Errors and global state, which everything else may use."""
