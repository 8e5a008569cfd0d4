"""Experts in compressed-tensors' layouts, which vLLM and transformers read. docs/export.md describes them."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from tilework.formats import FORMATS, SCHEMES, Packed
from tilework.formats.weight import rounded
from tilework.hf._folding import Folds
from tilework.moe.quantize import Statistics, importances, smoothing_factors
from tilework.moe.weights import ExpertWeights, Projection
from tilework.runtime.gpu import gpu_of

# By scheme: compressed-tensors' name for the layout, and the bits and type of a weight.
_LAYOUTS = {
    "int8": ("int-quantized", 8, "int"),
    "fp8": ("float-quantized", 8, "float"),
    "fp8-block": ("float-quantized", 8, "float"),
    "int8-weights": ("pack-quantized", 8, "int"),
    "fp8-weights": ("naive-quantized", 8, "float"),
    "int4": ("pack-quantized", 4, "int"),
    "mxfp4": ("mxfp4-pack-quantized", 4, "float"),
    "mxfp4-fp8": ("mxfp4-pack-quantized", 4, "float"),
    "nvfp4": ("nvfp4-pack-quantized", 4, "float"),
}
_FP4_SETTINGS = {
    "mxfp4": {"scale_dtype": "torch.uint8", "zp_dtype": "torch.uint8"},
    "nvfp4": {"scale_dtype": "torch.float8_e4m3fn", "strategy": "tensor_group"},
}
_MARLIN_GROUPS = (32, 64, 128)  # vLLM's other kernel takes any group, but no zero point
_EXPERTS_AT_ONCE = 8  # bounds the float32 copy
_log = logging.getLogger("tilework")


@dataclass(frozen=True)
class Export:
    """A scheme and its settings. `of` refuses those that the format or vLLM cannot express."""

    scheme: str
    group_size: int | None  # None for a scale to each output, or to each block
    zero_point: bool

    @classmethod
    def of(cls, scheme: str, blank: Packed, device: torch.device) -> "Export":
        """`blank` is any weight rounded with the caller's settings, which shows the defaults too."""
        if scheme not in _LAYOUTS:
            raise ValueError(f"scheme is {scheme}, which cannot be exported; use {', '.join(_LAYOUTS)}.")
        own = SCHEMES[scheme]
        if device.type == "cuda" and own.on(gpu_of(device)) != own:
            raise ValueError(
                f"This GPU's fp8 is not the e4m3fn of compressed-tensors; export {scheme} on a CPU."
            )
        group_size, zero_point = None if own.block else blank.group_size, blank.zero is not None
        if own.inputs and own.format not in _FP4_SETTINGS and group_size is not None:
            raise ValueError(f"group_size is given, but vLLM runs {scheme} experts with none; leave it out.")
        if zero_point and group_size not in _MARLIN_GROUPS:
            raise ValueError(f"group_size is {group_size}; with a zero point, vLLM needs 32, 64 or 128.")
        return cls(scheme, group_size, zero_point)

    @property
    def layout(self) -> str:
        return _LAYOUTS[self.scheme][0]

    def check(self, layers: dict[str, ExpertWeights]) -> None:
        """Refuse sizes that the layout cannot hold, and log what readers lack. No weight is read."""
        for layer, experts in layers.items():
            self._check_sizes(layer, experts)
        if self.scheme == "fp8-weights":
            _log.warning("vLLM does not read experts in fp8-weights; for it, export fp8 or int8-weights.")
        if any(experts.down.bias is not None for experts in layers.values()):
            _log.warning("These experts have biases, and vLLM may not read those in compressed-tensors.")

    def _check_sizes(self, layer: str, experts: ExpertWeights) -> None:
        own, in_word = SCHEMES[self.scheme], 32 // _LAYOUTS[self.scheme][1]
        for name, size in zip(("hidden", "intermediate"), experts.sizes[1:], strict=True):
            subject = f"Cannot export {layer} in {self.scheme}: its {name} size is {size}"
            if own.block and size % own.block:
                raise ValueError(f"{subject}, which blocks of {own.block} do not divide; use fp8.")
            if self.group_size and size % self.group_size:
                advice = "another scheme" if own.format in _FP4_SETTINGS else "a group size that does"
                raise ValueError(f"{subject}, which groups of {self.group_size} do not divide; use {advice}.")
            if self.layout == "pack-quantized" and size % in_word:
                raise ValueError(f"{subject}, which does not fill words of {in_word} codes; use int8.")

    def recipe(self, ignore: list[str]) -> dict[str, Any]:
        """The `quantization_config`."""
        _, bits, type = _LAYOUTS[self.scheme]
        own, numbers = (
            SCHEMES[self.scheme],
            {"num_bits": bits, "type": type, "symmetric": not self.zero_point},
        )
        weights: dict[str, Any] = {"strategy": "channel", "dynamic": False}
        inputs: dict[str, Any] = {"num_bits": 8, "strategy": "token", "dynamic": True}
        if own.block:
            weights |= {"strategy": "block", "block_structure": [own.block, own.block]}
            inputs |= {"strategy": "group", "group_size": own.block}
        elif self.group_size:
            weights |= {"strategy": "group", "group_size": self.group_size}
        elif self.layout == "pack-quantized":
            weights |= {"group_size": -1}  # it means the same as none, on which vLLM 0.26 fails
        group = {
            "targets": ["Linear"],
            "format": self.layout,
            "weights": numbers | weights | _FP4_SETTINGS.get(own.format, {}),
            "input_activations": numbers | inputs if own.inputs else None,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": self.layout,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ignore,
        }

    def quantized(
        self, experts: ExpertWeights, stats: Statistics | None, alpha: float, folds: Folds | None
    ) -> ExpertWeights:
        """The experts that the files will hold, gate's rows first. Folding also changes the model's norm."""
        count, hidden, intermediate = experts.sizes
        ones = experts.down.weight.codes.new_ones(count, max(hidden, intermediate), dtype=torch.float32)
        first, second = ones[:, :hidden], ones[:, :intermediate]
        if stats is not None and folds is not None:
            wanted = smoothing_factors(experts, stats, alpha, per_expert=False)
            first = folds.gate_up.apply(wanted[0]).expand(count, -1) if folds.gate_up else first
            second = wanted[1] if folds.down else second
        is_weighed = FORMATS[SCHEMES[self.scheme].format].weighs_errors
        weighing = importances(experts, stats) if stats is not None and is_weighed else {}

        order = torch.arange(experts.gate_up.weight.shape[1], device=ones.device)
        order = order.view(-1, 2).T.flatten() if experts.interleaved else order
        rows = torch.cat([ones[:, :intermediate], 1 / second], 1) if experts.gated else 1 / second
        w1, w2 = experts.gate_up.weight.codes, experts.down.weight.codes
        gate_up = self._rounded(
            "gate_up", w1, lambda e: w1[e, order] * first[e, None] * rows[e, :, None], weighing.get("gate_up")
        )
        down = self._rounded("down", w2, lambda e: w2[e] * second[e, None], weighing.get("down"))
        bias, down_bias = experts.gate_up.bias, experts.down.bias
        return experts._replace(
            gate_up=Projection(gate_up, None if bias is None else (bias[:, order] * rows).to(bias.dtype)),
            down=Projection(down, None if down_bias is None else down_bias.clone()),
            interleaved=False,
        )

    def _rounded(
        self, name: str, original: torch.Tensor, folded: Callable[[slice], torch.Tensor], importance: Any
    ) -> Packed:
        """`folded` gives some of the experts in float32, so that folding rounds nothing."""
        settings, parts = (SCHEMES[self.scheme], self.group_size, self.zero_point), []
        for start in range(0, len(original), _EXPERTS_AT_ONCE):
            stack = folded(some := slice(start, start + _EXPERTS_AT_ONCE))
            if self.scheme == "nvfp4":  # as one long row, a matrix keeps its groups but has one global scale
                row: Any = rounded(name, stack.flatten(1)[:, None], *settings)
                codes, scale = (each.view(*stack.shape[:2], -1) for each in (row.codes, row.scale))
                overall = (1 / (1 / row.global_scale)).expand(stack.shape[:2])  # files hold the reciprocal
                parts.append(row._replace(codes=codes, scale=scale, global_scale=overall))
            else:
                parts.append(
                    rounded(name, stack, *settings, None, None if importance is None else importance[some])
                )
        by_role: Any = zip(*(part.tensors for part in parts), strict=True)
        joined: list[Any] = [None if each[0] is None else torch.cat(each) for each in by_role]
        codes, scale, zero, overall = joined
        if self.layout == "pack-quantized":
            scale = scale.to(original.dtype)  # as vLLM and transformers hold it
        return parts[0]._replace(codes=codes, scale=scale, zero=zero, global_scale=overall)

    def tensors(self, experts: ExpertWeights) -> Iterator[tuple[int, str, dict[str, torch.Tensor]]]:
        """Each expert's number, and for each of its projections the role and the tensors by their names."""
        first = ("gate", "up") if experts.gated else ("up",)
        for projection, roles in ((experts.gate_up, first), (experts.down, ("down",))):
            for expert, (place, role) in product(range(experts.sizes[0]), enumerate(roles)):
                tensors = self._stored(_share(projection.weight.select(expert), place, len(roles)))
                if projection.bias is not None:
                    tensors["bias"] = projection.bias[expert].chunk(len(roles))[place]
                yield expert, role, tensors

    def _stored(self, matrix: Packed) -> dict[str, torch.Tensor]:
        codes, scale, zero, overall = matrix.tensors
        tensors: dict[str, Any] = {"weight_scale": scale}
        if self.layout == "pack-quantized":
            # A field is its signed code plus half its range, as int4's codes are already.
            fields = matrix.codes.view(torch.uint8) ^ 0x80 if matrix.format == "int8" else matrix.codes
            tensors |= {"weight_packed": fields.view(torch.int32), "weight_shape": torch.tensor(matrix.shape)}
        else:
            tensors["weight_packed" if matrix.format in _FP4_SETTINGS else "weight"] = codes
        if zero is not None:  # packed along the outputs
            pairs = (zero[0::2] | zero[1::2] << 4).T
            tensors["weight_zero_point"] = pairs.flatten().view(torch.int32).view(len(pairs), -1).T
        if overall is not None:
            tensors["weight_global_scale"] = 1 / overall[:1]
        return tensors


def _share(matrix: Packed, place: int, shares: int) -> Packed:
    """One of equal shares of its outputs."""
    return matrix.map(lambda each: each.chunk(shares)[place])
