"""Join one layer's matrices, as another tool stored them, into its experts."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from tilework.formats import Packed
from tilework.formats.eight_bits import BLOCK, by_row
from tilework.hf._experts import ModelExperts
from tilework.hf._hook import ExpertsModule, read_experts
from tilework.hf._layouts.parts import Matrix, Part
from tilework.hf._places import Slot
from tilework.moe.weights import ExpertWeights, Projection
from tilework.runtime.checks import FLOATS
from tilework.runtime.gpu import gpu_of

_READERS = 4  # as in transformers: one thread alone waits for each page of the file in turn
_INT4_MIDDLE = 8


class Piece(NamedTuple):
    matrix: Matrix
    bias: Part | None
    stored_bytes: int


class StoredExperts:
    """`obstacle` says why quantised ones must run in floats. Some causes show only as they are read."""

    def __init__(self, layer: str, module: ExpertsModule) -> None:
        self.layer, self.has_bias, self.obstacle = layer, module.has_bias, ""
        names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        weights = {name: getattr(module, name) for name in names}
        self.shapes = {
            name: (each.mT if module.is_transposed else each).shape for name, each in weights.items()
        }
        self.pieces: dict[str, dict[Slot, Piece]] = {name: {} for name in names}

    def add(self, slot: Slot, piece: Piece) -> None:
        key, (count, outputs, inputs) = piece.matrix.key, self.shapes[slot.parameter]
        own = self.pieces[slot.parameter]
        first = next(iter(own), slot)
        if slot in own or [each is None for each in first] != [each is None for each in slot]:
            raise ValueError(
                f"{key} and {own.get(slot, own[first]).matrix.key} claim the same place in the model"
            )
        rows = [*[count] * (slot.expert is None), outputs if slot.half is None else outputs // 2]
        if list(piece.matrix.shape) != [*rows, inputs]:
            found = f"{key} is {list(piece.matrix.shape)}"
            raise ValueError(f"{found}, but the configuration asks for {[*rows, inputs]}, both unpacked")
        if not self.has_bias and piece.bias:
            piece.bias.check_droppable()
        elif self.has_bias and not piece.bias:
            raise ValueError(f"the checkpoint lacks the bias of {key}")
        elif piece.bias and piece.bias.check_shape(rows).tensor.dtype not in FLOATS:
            raise ValueError(f"{piece.bias.key} does not hold floats")
        own[slot] = piece

    def check(self) -> None:
        """Once all are added. Puts them in order: by expert, and then gate before up."""
        for name, own in self.pieces.items():
            first = next(iter(own), Slot(self.layer, name, None, None))
            experts: Any = [None] if first.expert is None else range(self.shapes[name][0])
            halves: Any = [None] if first.half is None else range(2)
            slots = [Slot(self.layer, name, half, expert) for expert in experts for half in halves]
            if absent := [each for each in slots if each not in own]:
                whose = "" if absent[0].expert is None else f" of expert {absent[0].expert}"
                raise ValueError(f"the checkpoint lacks {absent[0].role}{whose} in {self.layer}")
            self.pieces[name] = {each: own[each] for each in slots}
            one, *others = self._matrices(name)
            if unheld := next((each for each in (one, *others) if each.kind is None), None):
                self.obstacle = f"{unheld.key} has 8 bits and zero points, which no Weight holds"
            elif other := next((each for each in others if each.kind != one.kind), None):
                self.obstacle = _differ(one, other)

    @property
    def is_quantized(self) -> bool:
        return any(each.kind != "float" for name in self.pieces for each in self._matrices(name))

    @property
    def stored_bytes(self) -> int:
        return sum(each.stored_bytes for own in self.pieces.values() for each in own.values())

    def packed_bytes(self) -> int | None:
        return self.stored_bytes if self.is_quantized and not self.obstacle else None

    def arrive(self, module: ExpertsModule, device: torch.device) -> ModelExperts | None:
        """Quantised experts to replace `module`, whose weights are on the meta device. Or else fills it."""
        if self.packed_bytes() is not None:
            try:
                weights, channels = self.read(blank := read_experts(module), device)
                as_original = weights._replace(interleaved=blank.interleaved)
                return ModelExperts(as_original, channels, interleaved=weights.interleaved)
            except Unshared as error:
                self.obstacle = str(error)
        self._fill(module, device)
        return None

    def _matrices(self, name: str) -> list[Matrix]:
        return [each.matrix for each in self.pieces[name].values()]

    def _fill(self, module: ExpertsModule, device: torch.device) -> None:
        def share(tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
            if slot.half is not None:
                tensor = (
                    tensor.chunk(2, 1)[slot.half] if module.is_concatenated else tensor[:, slot.half :: 2]
                )
            return tensor if slot.expert is None else tensor[slot.expert]

        for name, own in self.pieces.items():
            names = [name, f"{name}_bias"][: 1 + self.has_bias]
            weight, *biases = filled = [
                torch.empty_like(getattr(module, each), device=device) for each in names
            ]
            for slot, (matrix, stored_bias, _) in own.items():
                matrix.decode_into(share(weight.mT if module.is_transposed else weight, slot))
                if biases and stored_bias:
                    share(biases[0], slot).copy_(stored_bias.tensor)
            for each, tensor in zip(names, filled, strict=True):
                setattr(module, each, torch.nn.Parameter(tensor))

    def read(
        self, blank: ExpertWeights, device: torch.device, chosen: Sequence[int] | None = None
    ) -> tuple[ExpertWeights, torch.Tensor | None]:
        """`blank` with these weights, and `ModelExperts`' channels. Unless stacked, some may be `chosen`."""
        dtype = blank.down.weight.codes.dtype
        gate_up, down = (self._projection(name, device, chosen).cast(dtype) for name in self.pieces)
        weights = gate_up.weight, down.weight
        if any(each.inputs for each in weights) and not all(each.is_quantized for each in weights):
            raise Unshared("only one of their two projections is in 8 bits")
        is_split = self._slots()[0].half is not None
        experts = blank._replace(gate_up=gate_up, down=down, interleaved=blank.interleaved and not is_split)
        return _with_down_in_order(experts), down.order

    def _slots(self) -> list[Slot]:
        return [slot for own in self.pieces.values() for slot in own]

    @property
    def has_stacks(self) -> bool:
        return any(slot.expert is None for slot in self._slots())

    def _projection(self, name: str, device: torch.device, chosen: Sequence[int] | None) -> Projection:
        pieces = [each for slot, each in self.pieces[name].items() if chosen is None or slot.expert in chosen]
        matrices, (count, outputs, inputs) = [each.matrix for each in pieces], self.shapes[name]
        count = count if chosen is None else len(chosen)
        is_stack = (first := next(iter(self.pieces[name]))).expert is None

        def joined(tensors: Any) -> torch.Tensor:
            if is_stack:
                return torch.cat(tensors, 1) if len(tensors) > 1 else tensors[0]
            return torch.cat(tensors).unflatten(0, (count, -1))

        with _readers(device) as pool:
            weights, orders = zip(*pool.map(lambda each: each.read(device), matrices), strict=True)
        # If the gate's last block of scales is partial, up's would not line up after it.
        weights = _alike(
            matrices, weights, splits_blocks=first.half is not None and outputs % (2 * BLOCK) > 0
        )
        columns = zip(*(each.tensors for each in weights), strict=True)
        weight = Packed._make(
            [*(None if each[0] is None else joined(each) for each in columns), *weights[0].settings]
        )
        order = None
        if any(each is not None for each in orders):
            given = [torch.arange(inputs, device=device) if each is None else each for each in orders]
            halves = torch.stack(given).view(1 if is_stack else count, -1, inputs)
            if (differing := (halves != halves[:, :1]).any(2).flatten()).any():
                place = int(differing.nonzero()[0])
                raise Unshared(
                    f"{matrices[place - 1].key} and {matrices[place].key} differ in their act-order"
                )
            order = halves[:, 0].expand(count, inputs).to(torch.int32).contiguous()
        biases = [each.bias.tensor.to(device) for each in pieces if each.bias and self.has_bias]
        return Projection(runnable_on(device, weight), joined(biases) if biases else None, None, order)


class Unshared(ValueError):
    """The matrices cannot be one Weight."""


def _readers(device: torch.device) -> ThreadPoolExecutor:
    """On the caller's CUDA stream, which a new thread does not inherit."""
    if device.type != "cuda":
        return ThreadPoolExecutor(_READERS)
    return ThreadPoolExecutor(_READERS, "", torch.cuda.set_stream, (torch.cuda.current_stream(device),))


def runnable_on(device: torch.device, weight: Packed) -> Packed:
    """On a GPU without this fp8, such as an A100, activations stay in floats, and so lose nothing."""
    gpu = gpu_of(device) if weight.inputs == torch.float8_e4m3fn else None
    if gpu is None or gpu.fp8 == weight.inputs:
        return weight
    return weight._replace(inputs=None, group_size=weight.inputs_in_group or weight.group_size)


def _with_down_in_order(experts: ExpertWeights) -> ExpertWeights:
    """Down's inputs are gate_up's outputs, so reordering those rows leaves nothing for run time."""
    gate_up, channels = experts.gate_up, experts.down.order
    if channels is None:
        return experts
    index = torch.arange(len(channels), device=channels.device)[:, None], experts.rows_of(channels)
    bias = None if gate_up.bias is None else gate_up.bias[index]
    gate_up = gate_up._replace(weight=by_row(gate_up.weight).select(index), bias=bias)
    return experts._replace(gate_up=gate_up, down=experts.down._replace(order=None))


def _differ(one: Matrix, other: Matrix) -> str:
    return f"{one.key} and {other.key} differ in format or group size"


def _alike(matrices: list[Matrix], weights: Any, splits_blocks: bool) -> Any:
    """With the same parts, in shapes that can be joined along the outputs."""
    for matrix, weight in zip(matrices, weights, strict=True):
        if matrix.kind != "float" and not weight.is_quantized:
            raise Unshared(
                f"{matrix.key} has unequal groups, or 8 bits and zero points, which no Weight holds"
            )
        if weight.settings != weights[0].settings:
            raise Unshared(_differ(matrices[0], matrix))
    shapes = {None if each.scale is None else each.scale.shape for each in weights}
    if splits_blocks or len(shapes) > 1:
        weights = [by_row(each) for each in weights]
    if zeros := [each.zero for each in weights if each.zero is not None]:
        middle = torch.full_like(zeros[0], _INT4_MIDDLE)
        weights = [each._replace(zero=middle) if each.zero is None else each for each in weights]
    return weights
