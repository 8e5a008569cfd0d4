"""The device-side vocabulary that kernels are written in."""
