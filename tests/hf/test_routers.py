"""`route` against transformers' own routers."""

import pytest
import torch
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

import tilework as tw


def assert_agrees(router, device, k, **rule):
    """Experts are compared as sets, since a router need not order them."""
    for tensor in router.to(device).requires_grad_(False).state_dict().values():
        tensor.normal_(std=0.2)
    logits, weights, ids = router(torch.randn(40, 32, device=device))
    bias = getattr(router, "e_score_correction_bias", None)
    our_weights, our_ids = tw.route(logits, k, bias=bias, **rule)
    assert torch.equal(our_ids.sort().values.long(), ids.sort().values)
    torch.testing.assert_close(our_weights.gather(1, our_ids.argsort()), weights.gather(1, ids.argsort()))


@pytest.mark.parametrize("renormalize", [False, True])
def test_deepseek_v3(device, renormalize):
    router = DeepseekV3TopkRouter(transformers.DeepseekV3Config(hidden_size=32, norm_topk_prob=renormalize))
    assert_agrees(
        router, device, 8, score="sigmoid", renormalize=renormalize, groups=8, keep_groups=4, scale=2.5
    )


@pytest.mark.parametrize("renormalize", [False, True])
def test_qwen3_moe(device, renormalize):
    router = Qwen3MoeTopKRouter(transformers.Qwen3MoeConfig(hidden_size=32, norm_topk_prob=renormalize))
    assert_agrees(router, device, 8, renormalize=renormalize)


def test_gpt_oss(device):
    assert_agrees(GptOssTopKRouter(transformers.GptOssConfig(hidden_size=32)), device, 4, renormalize=True)
