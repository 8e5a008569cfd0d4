"""Benchmarks behind the `tilework` command. Not part of the stable API.

`timing` is the method and `report` the results, for any operator. `layer/` holds the MoE layer's cases.
"""
