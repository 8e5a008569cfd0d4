"""Composable Mixture-of-Experts kernels on PyTorch and Triton."""
