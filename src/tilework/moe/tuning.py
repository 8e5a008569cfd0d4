"""The file in which `tilework tune` keeps the Policies that it measured. docs/tuning.md describes it."""

import functools
import json
import os
import re
import warnings
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from tilework.formats import Packed
from tilework.moe.policy import MoePolicy
from tilework.moe.problem import LayerProblem
from tilework.moe.products import down_product, gate_up_product
from tilework.ops.gemm.policy import GemmPolicy
from tilework.runtime.buffer import dtype_name
from tilework.runtime.files import replacing
from tilework.runtime.gpu import Gpu
from tilework.runtime.sizes import power_of_two

FORMAT, VERSION = "tilework-tuning", 1

Entries = dict[str, dict[str, Any]]


def tuning_path(gpu: Gpu) -> Path:
    return Path(os.environ.get("TILEWORK_TUNING") or _folder() / (re.sub(r"\W+", "-", gpu.name) + ".json"))


def tuning_paths() -> list[Path]:
    """Those of any GPU that exist. This does not start CUDA."""
    chosen = os.environ.get("TILEWORK_TUNING")
    return [
        each for each in ([Path(chosen)] if chosen else sorted(_folder().glob("*.json"))) if each.is_file()
    ]


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilework")


def key_of(problem: LayerProblem) -> str:
    """Token counts share the entry of the power of two that they round up to."""
    (experts, hidden, intermediate), k = problem.experts.sizes, problem.sort.ids.shape[1]
    weights = problem.experts.down.weight, problem.experts.gate_up.weight
    second, first = ((_name_of(w), w.is_quantized and not w.inputs) for w in weights)
    traits = {
        "ungated": not problem.experts.gated,
        "blocks": any(each.scaling and each.scaling.group_size for each in weights),
        "weights only": second[1],
        f"after {first[0]}{' weights' * first[1]}": first != second,  # the two projections differ
        f"of {problem.all_experts}": problem.all_experts != experts,
    }
    dtypes = dict.fromkeys([second[0], dtype_name(problem.x.dtype)])
    words = [f"{experts}x{k}x{hidden}x{intermediate}", *dtypes, *filter(traits.get, traits)]
    return f"{' '.join(words)}, {power_of_two(problem.tokens)} tokens"


def _name_of(weight: Packed) -> str:
    return (
        weight.format if weight.codes.dtype in (torch.uint8, torch.int16) else dtype_name(weight.codes.dtype)
    )


def entry_of(policy: MoePolicy) -> dict[str, Any]:
    products = {name: json.loads(getattr(policy, name).text) for name in ("gate_up", "down")}
    return products | {"scatter": policy.scatter, "sums_in_down": policy.sums_in_down}


def with_tuning(policy: MoePolicy, problem: LayerProblem, gpu: Gpu) -> MoePolicy:
    entry = _entries_in_use(tuning_path(gpu), gpu).get(key_of(problem))
    if entry is None:
        return policy
    fields = _fields(entry)
    gate_up, down = (_with_sums(fields[name], problem.fast_sums) for name in ("gate_up", "down"))
    sums_in_down = fields.get("sums_in_down", False)
    tuned = replace(policy, gate_up=gate_up, down=down, scatter=fields["scatter"], sums_in_down=sums_in_down)
    try:
        tuned.gate_up.check_against(gate_up_product(problem), gpu)
        tuned.down.check_against(down_product(problem, scatter=tuned.scatter), gpu)
    except ValueError:  # tuned for these sizes, but with strides that this call lacks
        return policy
    return tuned


def _with_sums(stored: GemmPolicy, fast_sums: bool) -> GemmPolicy:
    """The call decides how fp8 is summed, never the file."""
    if fast_sums:
        return replace(stored, fast_sums=stored.tile_m == 128)
    widest = stored.backend.WIDEST_PROMOTED if stored.fast_sums else stored.tile_n
    return replace(stored, fast_sums=False, tile_n=min(stored.tile_n, widest))


def read_entries(path: Path, gpu: Gpu) -> Entries:
    """An absent file has none. Any other fault raises a ValueError that names the file."""
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a tuning file") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{path} is not a tuning file")
    if document.get("version") != VERSION:
        raise ValueError(f"{path} has version {document.get('version')}, and this Tilework reads {VERSION}")
    if document.get("gpu") != gpu.name:
        raise ValueError(f"{path} was measured on {document.get('gpu')}, not on {gpu.name}")
    if document.get("checksum") != _checksum(document.get("entries")):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    try:
        for entry in document["entries"].values():
            MoePolicy(None, None, **_fields(entry))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} holds a Policy that this Tilework does not know") from error
    return document["entries"]


def store_entry(path: Path, gpu: Gpu, key: str, entry: dict[str, Any]) -> None:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):  # another run may be storing its own
        entries = read_entries(path, gpu) | {key: entry}
        header = {"format": FORMAT, "version": VERSION, "gpu": gpu.name, "checksum": _checksum(entries)}
        with replacing(path) as draft:
            draft.write_text(json.dumps(header | {"entries": entries}, indent=1) + "\n")


@functools.lru_cache(16)
def _entries_in_use(path: Path, gpu: Gpu) -> Entries:
    try:
        return read_entries(path, gpu)
    except ValueError as error:
        warnings.warn(f"{error}; the default Policies are used instead.", stacklevel=1)
        return {}


def _fields(entry: dict[str, Any]) -> dict[str, Any]:
    return entry | {name: GemmPolicy(**entry[name]) for name in ("gate_up", "down")}


def _checksum(entries: Entries | None) -> int:
    return zlib.crc32(json.dumps(entries, sort_keys=True).encode())
