import pytest
import torch

import oracles
from support import dirty_memory
from tilework.compat import aiter


@pytest.mark.parametrize("dispatch_policy", [0, 1, 2])
def test_moe_sorting(device, dispatch_policy):
    weights, ids = oracles.route(torch.randn(150, 12, device=device), 3)
    mask = [1, 0, 0, 1, 1, 1, 0, 1, 0, 0, 1, 1]
    options = torch.tensor(mask, device=device).int(), torch.tensor([140], device=device).int()
    with dirty_memory():
        entries, shares, labels, counts, moe_buf = aiter.moe_sorting(
            ids, weights.float(), 12, 21, torch.float16, 16, *options, dispatch_policy
        )
    length = int(counts[0])
    written = [each.tolist() for each in (entries[:length], shares[:length], labels[: length // 16], counts)]
    assert tuple(written) == oracles.packed_sort(ids, weights.float(), 12, 16, mask=mask, tokens=140)
    assert (moe_buf.shape, moe_buf.dtype) == ((150, 21), torch.float16) and not moe_buf[:140].any()


@pytest.mark.parametrize("renormalize", [False, True])
def test_topk_softmax_fills_its_arguments(device, renormalize):
    logits = torch.randn(5, 20, device=device)
    weights = torch.zeros(5, 4, device=device)[:, :3]  # AITER's callers keep a column for a shared expert
    ids, numbers = torch.zeros(2, 5, 3, dtype=torch.int32, device=device)
    assert aiter.topk_softmax(weights, ids, numbers, logits, renormalize) is None
    expected_weights, expected_ids = oracles.route(logits, 3, renormalize=renormalize)
    torch.testing.assert_close(weights, expected_weights.float())
    assert torch.equal(ids, expected_ids)
    assert numbers.tolist() == [[5 * slot + token for slot in range(3)] for token in range(5)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("return_local_topk_ids", True),
        ("accumulate", False),
        ("flat", True),
        ("output_aux", True),
        ("dispatch_policy", 3),
    ],
)
def test_moe_sorting_names_an_unsupported_option(name, value):
    with pytest.raises(ValueError, match=f"{name} is {value}"):
        aiter.moe_sorting(torch.zeros(2, 2).int(), torch.zeros(2, 2), 4, 8, torch.float16, **{name: value})


@pytest.mark.parametrize("option", [{"num_shared_experts": 1}, {"shared_expert_scoring_func": "sigmoid"}])
def test_topk_softmax_names_an_unsupported_option(option):
    out = torch.ones(2, 2), torch.ones(2, 2).int(), torch.ones(2, 2).int()
    with pytest.raises(ValueError, match=next(iter(option))):
        aiter.topk_softmax(*out, torch.zeros(2, 4), True, **option)
    assert all((each == 1).all() for each in out)


def test_quantisation_truncates_int8_and_is_slot_major(device, code_dtype):
    x, smooth = torch.randn(5, 40, device=device).half(), torch.rand(3, 40, device=device)
    ids, rounding = (
        torch.randint(3, (5, 2), device=device).int(),
        "zero" if code_dtype == torch.int8 else "nearest",
    )
    codes, scales = torch.empty(10, 40, dtype=code_dtype, device=device), torch.empty(10, 1, device=device)
    assert aiter.moe_smoothquant_fwd(codes, x, smooth, ids, scales) is None
    expected = oracles.smoothquant(x.repeat(2, 1), smooth[ids.T.flatten()], code_dtype, rounding)
    assert torch.equal(codes.float(), expected[0]) and torch.equal(scales, expected[1])

    aiter.smoothquant_fwd(codes[:5], x, smooth[:1], scales[:5])
    expected = oracles.smoothquant(x, smooth[0], code_dtype, rounding)
    for got in (codes[:5], scales[:5]), aiter.pertoken_quant(x, x_scale=smooth[0], quant_dtype=code_dtype):
        assert torch.equal(got[0].float(), expected[0]) and torch.equal(got[1], expected[1])


@pytest.mark.parametrize(
    "option",
    [
        {"scale": torch.ones(2, 1)},
        {"dtypeMax": 7},
        {"quant_dtype": torch.uint8},
        {"x_scale": torch.ones(2, 3)},
    ],
)
def test_unsupported_quantisation_is_named(option):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(option))} "):
        aiter.pertoken_quant(torch.ones(2, 3), **option)
