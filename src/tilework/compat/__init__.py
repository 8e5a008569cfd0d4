"""AITER's and vLLM's signatures and layouts, on Tilework's kernels. Neither library need be installed."""
