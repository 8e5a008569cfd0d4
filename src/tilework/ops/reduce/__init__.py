"""Several reductions of a tensor in one read."""
