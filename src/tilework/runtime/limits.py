"""The limits that several operators share."""

from tilework.runtime.checks import check_range

MOST_NUMBERED = 2**31 - 2**20  # rows, columns and routes are numbered in 32 bits, with room for a ragged tile
MOST_EXPERTS = 4096  # a row of logits, a histogram or the groups' offsets must fit in one block's registers
_LARGEST_TILE = 2**16  # elements; past this, compiling takes minutes


def check_count(what: str, count: int) -> None:
    """For anything that kernels number."""
    check_range(f"The number of {what}", count, 0, MOST_NUMBERED)


def check_tile(rows: int, columns: int, remedy: str) -> None:
    if rows * columns > _LARGEST_TILE:
        raise ValueError(
            f"policy would hold {rows} x {columns} elements, and a block may hold {_LARGEST_TILE}; {remedy}."
        )
