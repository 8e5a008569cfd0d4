"""Every kernel of the layer compiles, and fits, for GPUs that this machine need not have."""

import pytest
import torch

import tilework as tw
from moe.layers import random_experts, random_tokens


@pytest.mark.parametrize(
    ("gpu", "tokens", "dtype"),
    [
        ("h100", 1, torch.bfloat16),
        ("mi300x", 300, torch.float32),
        ("l40s", 700, torch.float16),
        ("h100", 8192, torch.bfloat16),
    ],
)
def test_default_policies(gpu, tokens, dtype):
    experts = random_experts(72, 1024, 352, dtype, "meta", biases=True)
    x, logits = random_tokens(tokens, experts)
    plans = [
        tw.explain(tw.topk_softmax, logits, 4, gpu=gpu),
        tw.explain(tw.moe_layer, x, logits, experts, 4, gpu=gpu),
        tw.explain(tw.fused_moe, x, experts, *tw.topk_softmax(logits, 4), gpu=gpu),
    ]
    for plan in plans:
        kernels = plan.compile()
        assert kernels
        for kernel in kernels:
            assert kernel.asm["hsaco" if gpu == "mi300x" else "cubin"]
            assert kernel.metadata.shared <= plan.gpu.shared_bytes


@pytest.mark.parametrize(
    ("count", "k", "most"), [(128, 8, 24), (512, 10, 48), (4096, 8, 160), (4096, 1, 300)]
)
def test_tables_stay_small_among_many_experts(count, k, most):
    experts = random_experts(count, 64, 32, torch.bfloat16, "meta")
    plan = tw.explain(tw.moe_layer, *random_tokens(8192, experts), experts, k, gpu="h100")
    assert plan.workspace_bytes <= 8192 * k * (2 * (64 + 32) + most)
