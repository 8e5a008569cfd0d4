"""Take our layers' tensors out of what `model.load_weights` is given, at first and in every reload."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from tilework.hf._foreign import Tensors
from tilework.serving._checkpoint import Checkpoint
from tilework.serving._shards import concatenated, tensor_shard
from tilework.serving._versions import log

Named = Iterable[tuple[str, torch.Tensor]]


class Stream:
    """It stands in for the model's `load_weights`. `layers` are vLLM's, by the Checkpoint's names."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: dict[str, Any],
        load_weights: Callable[..., Any],
        device: torch.device,
    ) -> None:
        self.checkpoint, self.layers, self.load_weights, self.device = (
            checkpoint,
            layers,
            load_weights,
            device,
        )
        self.keys = {name: set(checkpoint.layers[name]) for name in layers}
        self.waiting: dict[str, Tensors] = defaultdict(dict)
        self.is_first = True

    def load_first(self) -> None:
        """From the files themselves, so that it is the same with every loader."""
        # After vLLM's fork, the first new thread rebuilds PyTorch's pool. The readers would race to.
        with ThreadPoolExecutor(1) as alone:
            alone.submit(torch.get_num_threads)
        for name in self.layers:
            self._load(name, self.checkpoint.layers[name])
        self.checkpoint.layers.clear()  # which unmaps the files
        self.is_first = False

    def __call__(self, weights: Named, *arguments: Any, **keywords: Any) -> Any:
        """A trainer may send a layer in several calls, and under other names than the files have."""
        whole: list[str] = []
        borrowed: list[tuple[str, str]] = []
        loaded = self.load_weights(self._others(weights, whole, borrowed), *arguments, **keywords)
        for name, tensors in list(self.waiting.items()):
            try:
                if tensors.keys() <= self.keys[name]:
                    raise ValueError(f"{min(self.keys[name] - tensors.keys())} has not come")
                self.checkpoint.stored(name, tensors)
            except ValueError as error:
                self.layers[name].quant_method.fault = str(error)
                log.warning_once("An update of experts is incomplete so far; graphs run those of before it.")
            else:
                self._finish(name, whole)
        for name, key in borrowed:  # the sender may now reuse its buffers
            if key in self.waiting.get(name, ()):
                self.waiting[name][key] = self.waiting[name][key].clone()
        ours = {
            f"{self.layers[name].layer_name}.routed_experts.{each}"
            for name in whole
            for each, _ in self.layers[name].named_parameters()
        }
        return loaded if loaded is None else set(loaded) | ours

    def _others(
        self, weights: Named, whole: list[str], borrowed: list[tuple[str, str]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for key, tensor in weights:
            name, is_needed = self.checkpoint.layer_of(key)
            if name not in self.layers:
                if not key.startswith("tilework."):  # those of another pipeline stage
                    yield key, tensor
            elif is_needed and not self.is_first:
                if key in self.waiting[name]:  # an update that broke off is being sent again
                    self.waiting[name].clear()
                # A loader that reads straight to the GPU reuses its buffers within one call.
                self.waiting[name][key] = tensor.clone() if tensor.is_cuda else tensor
                borrowed += [(name, key)] * tensor.is_cpu
                if self.waiting[name].keys() == self.keys[name]:
                    self._finish(name, whole)

    def _finish(self, name: str, whole: list[str]) -> None:
        self._load(name, self.waiting.pop(name))
        self.layers[name].quant_method.fault = None
        whole.append(name)

    @torch.no_grad()
    def _load(self, name: str, tensors: Tensors) -> None:
        layer = self.layers[name]
        method, moe = layer.quant_method, layer.moe_config
        chosen = [
            each for each in range(moe.num_experts) if layer.expert_map_manager.map_global_to_local(each) >= 0
        ]
        shards = (
            tensor_shard(each, moe.tp_rank, moe.tp_size)
            for each in self.checkpoint.read(name, tensors, chosen, self.device)
        )
        if parts := [method.rounded(each) for each in shards if each is not None]:
            method.hold(layer, concatenated(parts))
