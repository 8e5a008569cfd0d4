import json
import os
import re
import subprocess
import sys

import pytest
import torch
import transformers

from hf.models import tiny_model, tiny_tokenizer
from tilework import Experts
from tilework.hf import _hook, load

PROMPT = "[/w1] [/w2] [/w3]"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "[bold]model"


def save(folder, family="granitemoe", chat_template=None, **settings):
    model, tokenizer = tiny_model(family, **settings), tiny_tokenizer()
    tokenizer.chat_template = chat_template
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def stock_answer(model, prompt, count):
    tokenizer = tiny_tokenizer()
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    answer = model.generate(tokens, max_new_tokens=count, do_sample=False)[0, -count:]
    return tokenizer.decode(answer, skip_special_tokens=True)


@pytest.fixture
def dtypes_run(monkeypatch):
    """The dtype of each call that reached Tilework's layer."""
    seen, call = [], _hook._SHORTCUTS.call

    def spy(function, settings, tensors):
        seen.append(tensors[0].dtype)
        return call(function, settings, tensors)

    monkeypatch.setattr(_hook._SHORTCUTS, "call", spy)
    return seen


@pytest.mark.no_interpreter
def test_the_answer_is_stocks_and_its_markup_stays_text(tilework, folder, device, dtypes_run):
    expected = stock_answer(save(folder), PROMPT, 6)
    result = tilework("generate", folder, PROMPT, "--max-tokens", 6, "--device", device)
    assert result.exit_code == 0
    assert "[/w" in expected and result.stdout == f"{expected}\n"
    assert re.search(rf"Experts: tilework, on {device}.* then 5 more at [\d.]+ tokens/s\.", result.stderr)
    if device.type == "cuda":  # two steps warm up, one is captured, and the rest run no Python
        assert result.stderr.endswith("Decoded from a CUDA graph.\n")
    else:
        assert result.stderr.endswith("No CUDA graph, because the model is not on a GPU.\n")
    assert dtypes_run == [torch.float32] * 2 * (4 if device.type == "cuda" else 6)


def test_compile_is_harmless_without_a_graph(tilework, folder):
    expected = stock_answer(save(folder), PROMPT, 4)
    result = tilework("generate", folder, PROMPT, "--max-tokens", 4, "--device", "cpu", "--compile")
    assert result.stdout == f"{expected}\n"


def test_the_chat_template_is_applied(tilework, folder):
    template = "[/w7] {{ messages[0].content }}{% if add_generation_prompt %} [/w8]{% endif %}"
    model = save(folder, chat_template=template)
    expected = stock_answer(model, f"[/w7] {PROMPT} [/w8]", 4)
    assert expected != stock_answer(model, PROMPT, 4)
    assert tilework("generate", folder, PROMPT, "--max-tokens", 4).stdout == f"{expected}\n"


def test_spaces_in_the_answer_are_left_alone(tilework, folder):
    model = save(folder)
    edit_json(folder / "tokenizer_config.json", clean_up_tokenization_spaces=True)
    expected = stock_answer(model, PROMPT, 4)
    word = expected.split()[-1]
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace(word, "?"))
    assert tilework("generate", folder, PROMPT.replace(word, "?"), "--max-tokens", 4).stdout.endswith(" ?\n")


def test_dtype_and_experts_can_be_chosen(tilework, folder, dtypes_run):
    save(folder)
    command = ("generate", folder, PROMPT, "--max-tokens", 1)
    assert "Experts: eager" in tilework(*command, "--experts", "eager").stderr
    assert not dtypes_run
    for name in ("bfloat16", "bf16", "auto"):
        assert tilework(*command, "--dtype", name).exit_code == 0
    assert dtypes_run[::2] == [torch.bfloat16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {}, "is not a Mixture-of-Experts model"),
        ("jetmoe", {}, "has experts, but its architecture lacks transformers' experts hook"),
        ("mixtral", {"hidden_act": "prelu"}, "MixtralExperts._apply_gate"),
    ],
)
def test_an_architecture_is_refused_before_its_weights_are_read(refusal, folder, family, settings, message):
    tiny_model(family, **settings).config.save_pretrained(folder)
    assert message in refusal("generate", folder, PROMPT)


def test_a_scheme_converts_the_experts(tilework, refusal, folder):
    save(folder)
    expected = stock_answer(load(folder, scheme="mxfp4"), PROMPT, 8)
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        result = tilework(
            "generate", folder, PROMPT, "--scheme", "mxfp4", "--max-tokens", "8", "--device", "cpu"
        )
    assert result.stdout == expected + "\n"
    assert [each.down.format for each in seen if isinstance(each, Experts)] == ["mxfp4"] * 2
    assert refusal("generate", folder, PROMPT, "--scheme", "int3").startswith("--scheme is 'int3'")


def test_a_model_that_does_not_generate_is_refused(refusal, folder):
    transformers.SwitchTransformersConfig().save_pretrained(folder)
    assert refusal("generate", folder, PROMPT) == f"{folder} is not a causal language model."


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "its quant_method is hqq"),
        ({"model_type": "unheard_of"}, "Cannot read the configuration of"),
        ({"intermediate_size": 16}, "is [4, 32, 24], but the configuration asks for [4, 32, 16]"),
        ({"num_hidden_layers": 3}, "the checkpoint lacks model.layers.2."),
    ],
)
def test_a_configuration_that_cannot_run_is_refused(refusal, folder, changes, message):
    save(folder)
    edit_json(folder / "config.json", **changes)
    assert message in refusal("generate", folder, PROMPT)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("config.json", "Cannot read the configuration of"),
        ("model.safetensors", "Cannot load the weights of"),
        ("tokenizer.json", "Cannot load the tokenizer of"),
    ],
)
def test_a_truncated_file_is_refused(refusal, folder, name, message):
    save(folder)
    os.truncate(folder / name, 100)
    assert refusal("generate", folder, PROMPT).startswith(f"{message} {folder}: ")


def test_a_missing_model_is_refused(refusal, folder):
    for name in (folder, "nobody/nothing", "[/bold]"):
        assert refusal("generate", name, PROMPT).startswith(f"Cannot find {name}: ")


def test_bad_arguments_are_refused(refusal, tilework, folder):
    save(folder)
    assert refusal("generate", folder, PROMPT, "--dtype", "int8").startswith("--dtype is 'int8'")
    assert "finds no tokens" in refusal("generate", folder, "")
    assert "is named fast: try" in refusal("generate", folder, PROMPT, "--experts", "fast")
    assert "with sonicmoe" in refusal("generate", folder, PROMPT, "--experts", "sonicmoe", "--device", "cpu")
    assert tilework("generate", folder, PROMPT, "--max-tokens", 0).exit_code == 2


def test_a_chat_template_that_raises_is_reported(refusal, folder):
    save(folder, chat_template="{{ raise_exception('A system message is required') }}")
    assert "A system message is required" in refusal("generate", folder, PROMPT)


def test_a_tokenizer_larger_than_the_model_is_refused(refusal, folder):
    save(folder, vocab_size=3)
    assert "token 3" in refusal("generate", folder, PROMPT)


def test_without_transformers_the_extra_is_named(refusal, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("tilework.hf")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "transformers.integrations.moe", None)
    assert "pip install 'tilework[hf]'" in refusal("generate", "model", PROMPT)


def test_a_real_process_prints_only_the_sentence(folder):
    """In this process, transformers' log would go past the captured stream."""
    save(folder)
    edit_json(folder / "config.json", intermediate_size=16)
    command = [sys.executable, "-m", "tilework.cli", "generate", folder, PROMPT]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (result.returncode, result.stdout) == (1, "")
    (sentence,) = result.stderr.splitlines()
    assert sentence.startswith(f"Cannot load the weights of {folder}: ")
