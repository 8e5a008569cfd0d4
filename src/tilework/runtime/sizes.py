"""Integer arithmetic for Policies and Plans."""

MOST_NUMBERED = 2**31 - 2**20  # rows, columns and routes are numbered in 32 bits, with room for a ragged tile


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def power_of_two(size: int) -> int:
    """The smallest power of two that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()


def clamp(value: int, lowest: int, highest: int) -> int:
    return max(lowest, min(value, highest))
