"""A simulation as a function from arrays to arrays that leaves no trace, and its derivatives as more such functions."""
