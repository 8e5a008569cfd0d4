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
