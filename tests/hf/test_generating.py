"""`tilework.hf.generate` against plain `generate`. On a CPU, recorded ATen calls stand for the graph."""

import contextlib
import logging

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tilework.hf
from hf.models import FAMILIES, VOCABULARY, tiny_model
from tilework.hf import _generating
from tilework.hf._generating import generate_and_explain

NEW = 10
EAGER = 3  # tokens that come from the prompt and the two warm-up steps
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
SETTINGS = {
    "gpt_oss": {"sliding_window": 4},
    "mixtral": {"sliding_window": 7},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "moe"],
        **{"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1, "ssm_state_size": 8, "chunk_size": 4},
    },
}


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it replays fixed calls on fixed memory, and capturing it changes no tensor."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "this would break a capture"
        if torch.Tag.inplace_view in operation.tags:
            return operation(*args, **(kwargs or {}))
        if operation._schema.is_mutable and isinstance(args[0], torch.Tensor):
            self.overwritten.append((args[0], args[0].clone()))
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        for operation, args, kwargs, result in self.calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


def record(gpu, step):
    with Recording() as recording:
        output = step()
    for tensor, values in reversed(recording.overwritten):
        tensor.copy_(values)
    return recording.replay, output


@pytest.fixture
def replays(monkeypatch, device):
    """Has an entry for each replay, of a real graph on a GPU."""
    gpu, seen = _generating._Gpu, []
    capture = gpu.capture if device.type == "cuda" else record

    def counted(self, step):
        replay, output = capture(self, step)
        return lambda: seen.append(replay()), output

    monkeypatch.setattr(gpu, "capture", counted)
    if device.type == "cpu":
        monkeypatch.setattr(gpu, "TYPE", "cpu")
        monkeypatch.setattr(gpu, "aside", lambda self: contextlib.nullcontext())
        monkeypatch.setattr(gpu, "waits", lambda self: contextlib.nullcontext([]))
    return seen


pytestmark = pytest.mark.no_interpreter
on_cpu = pytest.mark.parametrize("device", [torch.device("cpu")], ids=["twin"])


def left_padded(device):
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]], device=device)
    return {"input_ids": torch.randint(VOCABULARY, (2, 5)).to(device), "attention_mask": mask}


def compare(model, *args, compile=False, **keywords):
    """Check tokens and logits against plain `generate`, and return why no graph was used."""
    keywords = {"max_new_tokens": NEW, **WITH_LOGITS, **keywords}
    torch.manual_seed(1)
    expected = model.generate(*args, **keywords)
    torch.manual_seed(1)
    found, why_not = generate_and_explain(model, *args, compile=compile, **keywords)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=2e-3, rtol=2e-3)
    return why_not


def check_family(family, device, replays):
    model = tiny_model(family, "tilework", **SETTINGS.get(family, {})).to(device)
    assert compare(model, **left_padded(device)) is None
    assert len(replays) == NEW - EAGER
    assert "forward" not in vars(model)


@on_cpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_matches_plain_generate(family, device, replays):
    check_family(family, device, replays)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")], ids=["gpu"])
class TestOnAGpu:
    @pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
    def test_a_padded_batch_matches_plain_generate(self, family, device, replays):
        check_family(family, device, replays)

    def test_a_compiled_step_is_replayed(self, device, replays):
        model = tiny_model("granitemoe", "tilework", num_hidden_layers=1).to(device)
        assert compare(model, **left_padded(device), compile=True) is None
        assert len(replays) == NEW - EAGER - 1

    def test_a_wait_inside_an_operation_is_found(self, device, replays):
        model = tiny_model("granitemoe", "tilework").to(device)
        norm = model.model.norm.forward
        model.model.norm.forward = lambda x: norm(x) * torch.tensor(1.0, device=device)
        assert compare(model, **left_padded(device)).startswith("a step waits for the GPU")
        assert not replays


def test_quantised_experts_are_replayed(device, replays, tmp_path):
    tiny_model("granitemoe").save_pretrained(tmp_path)
    model = tilework.hf.load(tmp_path, device=device, scheme="int8-weights")
    assert compare(model, **left_padded(device)) is None
    assert len(replays) == NEW - EAGER


def test_a_full_cache_grows_and_is_captured_again(device, replays, monkeypatch):
    monkeypatch.setattr(_generating, "_FIRST_ROOM", 5)
    monkeypatch.setattr(_generating, "_GRAIN", 2)
    model = tiny_model("granitemoe", "tilework").to(device)
    assert compare(model, **left_padded(device), max_new_tokens=14) is None
    assert len(replays) == 14 - EAGER - 2


@on_cpu
@pytest.mark.parametrize(
    "keywords",
    [
        {"do_sample": True, "num_return_sequences": 2, "repetition_penalty": 1.3},
        {"guidance_scale": 1.5},  # calls the model with another cache
        {"prefill_chunk_size": 2},
        {"max_new_tokens": None, "max_length": 9},
    ],
)
@pytest.mark.parametrize("length", [1, 3])
def test_generates_options_apply(device, replays, keywords, length):
    model = tiny_model("granitemoe", "tilework")
    assert compare(model, torch.randint(VOCABULARY, (1, length)), **keywords) is None
    assert replays


@on_cpu
def test_each_token_is_streamed_before_the_next_step(device, replays):
    model, prompt, seen = tiny_model("granitemoe", "tilework"), torch.tensor([[1, 2, 3]]), []

    class Streamer(transformers.generation.BaseStreamer):
        def put(self, value):
            seen.append((value.flatten(), len(replays)))

        def end(self):
            pass

    config = transformers.GenerationConfig(max_new_tokens=6)
    found = tilework.hf.generate(model, prompt, config, streamer=Streamer())
    tokens, counts = zip(*seen, strict=True)
    assert torch.equal(found, model.generate(prompt, config)) and torch.equal(found[0], torch.cat(tokens))
    assert counts == (0, 0, 0, 0, 1, 2, 3) and not config.disable_compile


@on_cpu
@pytest.mark.parametrize(
    ("settings", "keywords", "reason"),
    [
        ({"experts": "eager"}, {}, "waits for the GPU"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 9},
            {},
            "waits for the GPU",
        ),
        ({}, {"num_beams": 2}, "neither greedy"),
        ({}, {"prompt_lookup_num_tokens": 2}, "neither greedy"),
        ({}, {"use_cache": False}, "its own cache"),
        ({}, {"cache_implementation": "static"}, "its own cache"),
        ({}, {"output_hidden_states": True}, "hidden states"),
        ({}, {"max_new_tokens": EAGER}, "ended before"),
    ],
)
def test_what_a_graph_would_get_wrong_is_decoded_eagerly(device, replays, settings, keywords, reason):
    model = tiny_model("granitemoe", **{"experts": "tilework", **settings})
    assert reason in compare(model, torch.tensor([[1, 2, 3]]), **keywords)
    assert not replays


@on_cpu
def test_python_that_a_graph_would_skip_is_found(device, replays, monkeypatch):
    model, prompt = tiny_model("granitemoe", "tilework"), torch.tensor([[1, 2, 3]])
    with model.model.norm.register_forward_hook(lambda *_: None):
        assert "forward hooks" in compare(model, prompt)
    update = transformers.StaticLayer.update

    def counting(layer, *args, **keywords):
        layer.count = getattr(layer, "count", 0) + 1
        return update(layer, *args, **keywords)

    monkeypatch.setattr(transformers.StaticLayer, "update", counting)
    assert "changes its cache in Python" in compare(model, prompt)
    assert not replays


def test_on_a_cpu_it_is_plain_generate_and_logs_why(caplog):
    model, prompt = tiny_model("granitemoe", "tilework"), torch.tensor([[1, 2, 3]])
    with caplog.at_level(logging.INFO, "tilework.hf"):
        found = tilework.hf.generate(model, prompt, max_new_tokens=4, compile=True)
    assert torch.equal(found, model.generate(prompt, max_new_tokens=4))
    assert "because the model is not on a GPU" in caplog.text
