"""Fields and ndarrays, and their layout. It builds on `_values`."""
