"""An elementwise PyTorch function becomes a Triton device function.

    function --trace--> text --Program.parse--> Program --device_function--> @triton.jit

The text is what travels: it fits a custom operator's schema and keys every cache.
"""

from tilework.pointwise.derivative import one_result
from tilework.pointwise.emit import device_function, reducing_function
from tilework.pointwise.program import Program
from tilework.pointwise.tracer import trace

__all__ = ["Program", "device_function", "one_result", "reducing_function", "trace"]
