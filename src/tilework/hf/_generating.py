"""transformers' own `generate`, with its decoding steps replayed from a CUDA graph."""

import copy
import functools
import inspect
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel, StaticCache
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

from tilework.runtime import private
from tilework.runtime.dispatch import are_plain

# Attention reads the whole of a static cache, so it starts with room for this many new tokens, and doubles.
_FIRST_ROOM = 1024
_GRAIN = 256  # similar lengths share a cache's shape, and so their compiled code
# Cache layers whose state is all in tensors. They are named because releases have different ones.
_REPLAYABLE = {
    "StaticLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndStaticFullAttentionLayer",
    "DummyLayer",
}


def generate(model: PreTrainedModel, *args: Any, compile: bool = False, **keywords: Any) -> Any:
    """`model.generate(*args, **keywords)`, decoding from a CUDA graph with a static cache where it can.

    `compile=True` first passes the step through `torch.compile`, which fuses the model's small kernels.
    Where a graph cannot be used, it decodes eagerly, and the logger `tilework.hf` says why at level INFO.
    """
    output, why_not = generate_and_explain(model, *args, compile=compile, **keywords)
    if why_not:
        logging.getLogger("tilework.hf").info("Decoded without a CUDA graph, because %s.", why_not)
    return output


def generate_and_explain(
    model: Any, *args: Any, compile: bool = False, **keywords: Any
) -> tuple[Any, str | None]:
    """The output, and why it did not come from a graph, or None if it did."""
    if why_not := _why_not_model(model):
        return model.generate(*args, **keywords), why_not
    named = inspect.signature(model.generate).bind(*args, **keywords).arguments
    keywords = named.pop("kwargs", {}) | named
    others = {name: value for name, value in keywords.items() if name != "generation_config"}
    config, _ = model._prepare_generation_config(keywords.get("generation_config"), **others)
    prompt = keywords["input_ids"] if keywords.get("input_ids") is not None else keywords.get("inputs")
    if why_not := _why_not_call(config, prompt, keywords):
        return model.generate(**keywords), why_not

    room = min(config.max_new_tokens or _FIRST_ROOM, _FIRST_ROOM)
    try:
        steps = _Steps(model, -(-(prompt.shape[-1] + room) // _GRAIN) * _GRAIN, compile)
    except KeyError as layer_type:
        return model.generate(**keywords), f"transformers has no static cache for {layer_type} layers"
    if unknown := {type(layer).__name__ for layer in steps.cache.layers} - _REPLAYABLE:
        return model.generate(**keywords), f"its cache needs a {min(unknown)}"

    if keywords.get("generation_config") is None:
        keywords["disable_compile"] = True
    else:  # transformers deprecates settings beside a configuration
        keywords["generation_config"] = copy.deepcopy(keywords["generation_config"])
        keywords["generation_config"].disable_compile = True
    # A shallow copy shares the modules, and leaves the caller's model as other threads expect it.
    double = object.__new__(type(model))
    vars(double).update(vars(model), forward=functools.wraps(model.forward)(lambda *a, **k: steps(*a, **k)))
    try:
        return double.generate(**keywords | {steps.cache_name: steps.cache}), steps.why_not
    finally:
        steps.forget()  # left to the collector, the graph could be destroyed during another's capture


def _why_not_model(model: Any) -> str | None:
    if getattr(model.generate, "__func__", None) is not GenerationMixin.generate:
        return "the model has its own generate"
    if not isinstance(model, PreTrainedModel):
        return "the model is wrapped"
    if model.device.type != _Gpu.TYPE:
        return "the model is not on a GPU"
    tensors = [*model.parameters(), *model.buffers()]
    if not are_plain(tensors) or any(each.device != model.device for each in tensors):
        return "the weights are not plain tensors on one GPU"
    if model.config.is_encoder_decoder or not (
        model._can_compile_fullgraph and model._supports_default_dynamic_cache()
    ):
        return "the architecture does not support a static cache"
    if (attention := model.config.get_text_config(decoder=True)._attn_implementation) not in (
        "sdpa",
        "eager",
    ):
        return f"its attention is {attention}, not sdpa or eager"
    if model.training:
        return "the model is in training mode"
    hooks = [hook for each in list(model.modules())[1:] for hook in private.forward_hooks(each).values()]
    # transformers leaves hooks of its own, which are idle unless hidden states or the like are asked for.
    if not all(str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks):
        return "a graph would skip the model's forward hooks"
    return None


def _why_not_call(config: Any, prompt: Any, keywords: dict[str, Any]) -> str | None:
    mode = config.get_generation_mode(keywords.get("assistant_model"))
    if mode not in ("greedy_search", "sample") or keywords.get("custom_generate") is not None:
        return "decoding is neither greedy nor plain sampling"
    has_cache = any(keywords.get(name) is not None for name in ("cache", "past_key_values"))
    if has_cache or config.cache_implementation or not config.use_cache:
        return "the call chooses its own cache"
    if config.output_attentions or config.output_hidden_states:
        return "the call asks for attentions or hidden states"
    if not isinstance(prompt, torch.Tensor) or keywords.get("inputs_embeds") is not None:
        return "the prompt is not given as tokens"
    return None


class _Steps:
    """Stands for a model's forward during one `generate`, and owns the cache."""

    def __init__(self, model: Any, capacity: int, compile: bool) -> None:
        self.forward, self.gpu, self.capacity, self.length = model.forward, _Gpu(model.device), capacity, 0
        self.compiled = torch.compile(model.forward, dynamic=False) if compile else None
        self.cache_name = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        self.cache: Any = StaticCache(model.config, max_cache_len=capacity)
        # A sliding layer counts its tokens in Python. A full one does not, and the mask applies the window.
        self.cache.layers = [
            StaticLayer(capacity) if type(layer) is StaticSlidingWindowLayer else layer
            for layer in self.cache.layers
        ]
        self.why_not: str | None = "the answer ended before a step was captured"
        self.is_refused = False
        self.forget()

    def forget(self) -> None:
        self.inputs: Any = None
        self.run: Iterator[Any] | None = None

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if inputs.get(self.cache_name) is not self.cache:  # a logits processor's own call
            return self.forward(*args, **inputs)
        count = inputs["input_ids"].shape[-1]
        is_step = count == 1 and self.length and not self.is_refused
        output = self._step(inputs) if is_step else self.forward(**inputs)
        self.length += count
        if self.length == self.capacity:  # now, since the next step's mask is made before it is called
            self._grow()
        return output

    def _step(self, inputs: dict[str, Any]) -> Any:
        layouts = private.tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype, t.device), inputs)
        if self.run is None:
            self.layouts, self.inputs = layouts, private.tree_map_only(torch.Tensor, torch.clone, inputs)
            self.run = self._warm_up_and_replay(self.inputs)
        elif layouts != self.layouts:
            self.why_not, self.is_refused = "the inputs of a step change shape", True
            return self.forward(**inputs)
        for kept, new in zip(private.tree_leaves(self.inputs), private.tree_leaves(inputs), strict=True):
            if isinstance(kept, torch.Tensor):
                kept.copy_(new)
        return next(self.run)

    def _warm_up_and_replay(self, inputs: dict[str, Any]) -> Iterator[Any]:
        """Each step's output. A failed capture can break the CUDA context, so a step is watched first."""
        with self.gpu.aside():
            output = self.forward(**inputs)  # unwatched, since planning may wait for the GPU
        yield output

        watch, before = _Watch(self.gpu.device), self._python_state()
        with self.gpu.aside(), self.gpu.waits() as waits, private.with_dispatch_mode(watch):
            output = self.forward(**inputs)
        if watch.found or waits:
            self.why_not, self.is_refused = f"a step waits for the GPU{watch.found}", True
        elif self._python_state() != before:
            self.why_not, self.is_refused = "a step changes its cache in Python", True
        yield output

        if self.compiled:
            with self.gpu.aside():
                output = self.compiled(**inputs)
            yield output

        # Compiling waits for the GPU, so it must not start again during the capture.
        with (
            self.gpu.aside(),
            torch.compiler.set_stance("eager_on_recompile") if self.compiled else nullcontext(),
        ):
            replay, output = self.gpu.capture(lambda: (self.compiled or self.forward)(**inputs))
        self.why_not = None
        while True:
            replay()
            yield output  # `generate` copies the logits

    def _python_state(self) -> list[Any]:
        """What a graph would freeze: the cache's numbers and flags, and where its tensors are."""
        leaves = private.tree_leaves([vars(each) for each in (self.cache, *self.cache.layers)])
        return [(each.data_ptr(), each.shape) if isinstance(each, torch.Tensor) else each for each in leaves]

    def _grow(self) -> None:
        self.forget()
        self.capacity *= 2
        for layer in self.cache.layers:
            if isinstance(layer, StaticLayer):
                layer.max_cache_len = self.capacity
                if layer.keys is not None and layer.values is not None:
                    layer.keys = torch.cat([layer.keys, torch.zeros_like(layer.keys)], 2)
                    layer.values = torch.cat([layer.values, torch.zeros_like(layer.values)], 2)


class _Watch(private.TorchDispatchMode):
    """Names the first operation that needs the device's values on the host, or the host's on the device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.found = device, ""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        tensors = [each for each in private.tree_leaves((args, result)) if isinstance(each, torch.Tensor)]
        if not self.found and any(each.device == self.device for each in tensors):
            is_sized_by_values = torch.Tag.dynamic_output_shape in operation.tags
            if operation is torch.ops.aten.index.Tensor:
                is_sized_by_values = any(each is not None and each.dtype == torch.bool for each in args[1])
            crosses = any(each.device != self.device and each.numel() > 1 for each in tensors)
            if is_sized_by_values or crosses or torch.Tag.data_dependent_output in operation.tags:
                self.found = f", in {operation}"
        return result


class _Gpu:
    """All that needs CUDA, so that tests can put a stand-in here."""

    TYPE = "cuda"
    _LOCK = threading.Lock()  # threads share the stream and the debug mode
    _stream_of = staticmethod(functools.cache(torch.cuda.Stream))  # cuBLAS keeps a workspace for each stream

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Run in order, but on the stream that captures, so that libraries prepare for that one."""
        with self._LOCK, torch.cuda.device(self.device):
            main, side = torch.cuda.current_stream(), self._stream_of(self.device)
            side.wait_stream(main)
            try:
                with torch.cuda.stream(side):
                    yield
            finally:
                main.wait_stream(side)

    @contextmanager
    def waits(self) -> Iterator[list[Any]]:
        """Afterwards, the list has each synchronisation, even those inside an operation."""
        found: list[Any] = []
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield found
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        found += (each for each in caught if "called a synchronizing" in str(each.message))

    def capture(self, step: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """What replays the step, and the output that each replay fills."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
            output = step()
        return graph.replay, output
