"""The GEMM for Hopper, in Gluon: one warp group loads while two multiply, and blocks outlive their tiles.

It shares the partitioner and the epilogue's arithmetic with the Triton kernel.
"""
