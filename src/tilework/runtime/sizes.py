"""Integer arithmetic for Policies and Plans."""

CPU_PIECE = 2**18  # elements that a twin takes at once: in float32, a few such temporaries stay in cache


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def power_of_two(size: int) -> int:
    """The smallest power of two that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()


def clamp(value: int, lowest: int, highest: int) -> int:
    return max(lowest, min(value, highest))
