"""Stock vLLM's own kernels compute from an export what `tilework.hf` does."""

import os
import subprocess
import sys

import pytest
import torch

import tilework.hf
from hf import layouts
from hf.layouts.families import sizes
from hf.models import VOCABULARY, tiny_tokenizer, words

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::UserWarning")]

TOKENS = torch.randint(VOCABULARY - 1, (256,), generator=torch.Generator().manual_seed(0))
# A row's error over its length. Each side rounds 8-bit activations for itself, fp8 ones by up to 6%.
IN_16_BITS, IN_8_BITS = 0.03, 0.1
SCRIPT = """
import sys, torch, vllm
folder, tokens, vocabulary = sys.argv[1], torch.load(sys.argv[2]).tolist(), int(sys.argv[3])
llm = vllm.LLM(
    folder, skip_tokenizer_init=True, enforce_eager=True, max_model_len=512, max_num_batched_tokens=512,
    max_num_seqs=2, max_logprobs=vocabulary, kv_cache_memory_bytes=2**24, gpu_memory_utilization=0.01,
)
sampling = vllm.SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=vocabulary, detokenize=False)
(result,) = llm.generate({"prompt_token_ids": tokens}, sampling)
rows = [[step[token].logprob for token in range(vocabulary)] for step in result.prompt_logprobs[1:]]
torch.save(torch.tensor(rows), sys.argv[2])
"""


def stock_vllm(folder):
    """The log-probabilities after each token but the last."""
    torch.save(TOKENS, file := folder.with_name("tensor.pt"))
    environment = os.environ | {"TILEWORK_VLLM": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    command = [sys.executable, "-c", SCRIPT, folder, file, str(VOCABULARY)]
    done = subprocess.run(command, env=environment, text=True, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr[-8000:]
    return torch.load(file)


@torch.no_grad()
def error_from(model, actual):
    expected = model(TOKENS[None, :-1], use_cache=False).logits[0]
    actual, expected = (each - each.mean(1, keepdim=True) for each in (actual, expected))
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median()  # rounding reroutes a few tokens


@pytest.mark.parametrize(
    ("scheme", "options", "dtype", "tolerance"),
    [
        ("int4", {}, torch.float16, IN_16_BITS),
        ("int4", {"zero_point": True}, torch.bfloat16, IN_16_BITS),
        ("mxfp4", {}, torch.bfloat16, IN_16_BITS),
        ("nvfp4", {}, torch.bfloat16, IN_16_BITS),
        ("int8-weights", {}, torch.bfloat16, IN_16_BITS),
        ("int8", {}, torch.bfloat16, IN_8_BITS),
        ("fp8", {}, torch.bfloat16, IN_8_BITS),
        ("fp8-block", {}, torch.bfloat16, IN_8_BITS),
    ],
    ids=["int4", "int4-zeros", "mxfp4", "nvfp4", "int8-weights", "int8", "fp8", "fp8-block"],
)
def test_stock_vllm_runs_an_export(tmp_path, scheme, options, dtype, tolerance):
    original, export = tmp_path / "original", tmp_path / "export"
    layouts.write(original, layouts.Case("qwen3_moe", {}, {}, settings=sizes(256, 384), dtype=dtype))
    tiny_tokenizer().save_pretrained(original)
    tilework.hf.quantize(
        original, export, words(TOKENS), scheme, progress=False, format="compressed-tensors", **options
    )
    actual, model = stock_vllm(export), tilework.hf.load(export, dtype=torch.float32)
    assert error_from(model, actual) < tolerance
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda module, inputs, output: output * 0)
    assert error_from(model, actual) > 2 * IN_8_BITS, "the experts hardly matter"
