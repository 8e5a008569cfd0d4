"""How a compiled kernel writes to global memory, read from its assembly."""

import re
from typing import Any

# As in st.global.v4.b32 and red.global.add.noftz.v4.bf16x2: elements, their bits, and whether they are pairs.
_PTX_STORE = re.compile(r"\b(?:st|red|atom)\.global(?:\S*?\.v(\d))?\S*?\.(?:b|f|s|u|bf)(\d+)(x2)?\s")
_PTX_BULK_STORE = re.compile(r"cp\.async\.bulk\.tensor\.\dd\.global\.shared")
_AMD_STORE = re.compile(r"\b(?:global|buffer|flat)_store_(byte|short|dword)(?:x(\d))?")
_AMD_BYTES = {"byte": 1, "short": 2, "dword": 4}


def store_widths(kernel: Any) -> list[int]:
    """The distinct numbers of bytes that one lane writes with one instruction, widest first."""
    if "ptx" in kernel.asm:
        found = _PTX_STORE.findall(kernel.asm["ptx"])
        widths = {int(count or 1) * int(bits) // 8 * (2 if pair else 1) for count, bits, pair in found}
    else:
        widths = {
            _AMD_BYTES[kind] * int(count or 1) for kind, count in _AMD_STORE.findall(kernel.asm["amdgcn"])
        }
    return sorted(widths, reverse=True)


def stores_by_tma(kernel: Any) -> bool:
    return "ptx" in kernel.asm and bool(_PTX_BULK_STORE.search(kernel.asm["ptx"]))


def describe_stores(kernel: Any) -> str:
    if not {"ptx", "amdgcn"} & kernel.asm.keys():
        return "unknown: Triton's cache keeps only binaries"
    ways = ["TMA"] * stores_by_tma(kernel) + [f"{width} bytes" for width in store_widths(kernel)]
    return ", ".join(ways) or "atomic"
