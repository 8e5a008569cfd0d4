import random

import pytest
import torch

import oracles
import tilework as tw
from support import LAYOUTS, dirty_memory, sizes

POLICIES = [None, tw.RoutingPolicy("warp_per_row", 8, 4), tw.RoutingPolicy("block_per_row", 2, 4)]
every_path = pytest.mark.parametrize(
    "policy",
    [None, *(pytest.param(each, id=each.pipeline, marks=pytest.mark.no_twin) for each in POLICIES[1:])],
)


def assert_routes(actual, expected):
    assert [each.dtype for each in actual] == [torch.float32, torch.int32]
    assert torch.equal(actual[1], expected[1])
    torch.testing.assert_close(actual[0].double(), expected[0], rtol=1e-5, atol=1e-9)


@every_path
@sizes("topk_softmax", lambda tokens, *_: tokens > 130)
def test_published_sizes(device, policy, tokens, experts, topk, in_stride, out_stride):
    logits = torch.randn(tokens, in_stride, device=device).half()[:, :experts]
    weights = torch.full((tokens, out_stride), -7.0, device=device)
    ids = torch.full((tokens, out_stride), -7, dtype=torch.int32, device=device)
    routes = tw.topk_softmax(logits, topk, out=(weights[:, :topk], ids[:, :topk]), policy=policy)
    assert_routes(routes, oracles.route(logits, topk))
    assert (weights[:, topk:] == -7).all() and (ids[:, topk:] == -7).all()


@every_path
@sizes("topk_sigmoid")
def test_published_sigmoid_sizes(device, policy, tokens, experts, topk):
    logits = torch.randn(tokens, experts, device=device)
    routes = tw.route(logits, topk, score="sigmoid", policy=policy)
    assert_routes(routes, oracles.route(logits, topk, score="sigmoid"))


@pytest.mark.parametrize(
    ("experts", "k"), [(60, 6), (384, 8), (513, 10), (5, 5), (1, 1), (4096, 3), (70, 70)]
)
def test_odd_sizes(device, dtype, experts, k):
    logits = (3 * torch.randn(9, experts, device=device)).to(dtype)
    with dirty_memory():
        routes = tw.topk_softmax(logits, k, renormalize=True)
    assert_routes(routes, oracles.route(logits, k, renormalize=True))


@every_path
@pytest.mark.parametrize("renormalize", [False, True])
def test_rows_without_a_finite_logit(device, policy, renormalize):
    logits = torch.randn(7, 8, device=device)
    logits[1], logits[3], logits[5] = torch.nan, torch.inf, -torch.inf
    weights, ids = tw.topk_softmax(logits, 4, renormalize=renormalize, policy=policy)
    assert ids[1::2].tolist() == [[0, 1, 2, 3]] * 3
    assert weights[1::2].tolist() == [[1 / 4 if renormalize else 1 / 8] * 4] * 3
    assert_routes((weights[::2], ids[::2]), oracles.route(logits[::2], 4, renormalize=renormalize))


@every_path
def test_ranking(device, policy):
    nan, inf = torch.nan, torch.inf
    rows = [
        ([0, 0, 0, 0, 0, 0, 0, 0], [0, 1]),
        ([1, 3, 3, 3, 0, 0, 0, 0], [1, 2]),
        ([-1, -0.0, 0.0, -1, -1, -1, -1, -1], [1, 2]),
        ([nan, -inf, nan, -5, nan, nan, nan, nan], [3, 0]),
        ([-900, -500, -700, 0, -400, -800, -999, -999], [3, 4]),  # the probabilities underflow into ties
    ]
    logits = torch.tensor([row for row, _ in rows], device=device)
    assert tw.topk_softmax(logits, 2, policy=policy)[1].tolist() == [ids for _, ids in rows]


@every_path
@pytest.mark.parametrize("logit", [-50.0, -200.0])
def test_tiny_sigmoid_scores_still_share_the_weight(device, policy, logit):
    logits = torch.full((3, 64), logit, device=device)
    weights, _ = tw.route(logits, 8, score="sigmoid", renormalize=True, policy=policy)
    torch.testing.assert_close(weights, torch.full_like(weights, 1 / 8))


@pytest.mark.parametrize("seed", range(16))
def test_random_rules(device, seed):
    pick = random.Random(seed)
    groups, size = pick.choice([1, 2, 3, 8]), pick.choice([1, 2, 5, 32, 80])
    keep_groups = pick.randint(1, groups)
    k = pick.randint(1, min(keep_groups * size, 9))
    logits = torch.randn(pick.randint(1, 20), groups * size, device=device)
    rule = {
        "score": pick.choice(["softmax", "sigmoid"]),
        "renormalize": pick.random() < 0.5,
        "bias": pick.choice([None, torch.randn(groups * size, 2, device=device)[:, 1] / 4]),
        "groups": groups,
        "keep_groups": keep_groups,
        "scale": pick.choice([1.0, 2.5]),
    }
    routes = tw.route(logits, k, policy=pick.choice(POLICIES), **rule)
    assert_routes(routes, oracles.route(logits, k, **rule))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    logits = torch.randn(11, 60, device=device)
    out = [LAYOUTS[layout](torch.zeros(11, 4, dtype=d, device=device)) for d in (torch.float32, torch.int32)]
    tw.topk_softmax(LAYOUTS[layout](logits), 4, out=out)
    assert_routes(out, oracles.route(logits, 4))


@pytest.mark.parametrize("batch", [(), (2, 3), (0,), (2, 0)])
def test_leading_dimensions(device, batch):
    logits = torch.randn(*batch, 12, device=device)
    expected = [each.view(*batch, 3) for each in oracles.route(logits.view(-1, 12), 3)]
    assert_routes(tw.topk_softmax(logits, 3), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": 0}, ValueError, "k is 0; it must be from 1 to 8"),
        ({"k": 9}, ValueError, "k is 9"),
        ({"k": 2.0}, TypeError, "k is of type float"),
        ({"logits": torch.zeros(2, 8).double()}, TypeError, "logits is float64; use bfloat16"),
        ({"logits": torch.zeros(2, 4097)}, ValueError, "experts in logits is 4097"),
        ({"logits": [[0.0] * 8]}, TypeError, "logits is of type list"),
        ({"score": "tanh"}, ValueError, "score is 'tanh'; use 'softmax' or 'sigmoid'"),
        ({"bias": torch.zeros(7)}, ValueError, r"bias has shape \[7\]; it must be \[8\]"),
        ({"groups": 3}, ValueError, "must divide the 8 experts"),
        ({"groups": 8, "keep_groups": 1}, ValueError, "kept groups hold 1"),
        ({"scale": torch.inf}, ValueError, "scale is inf"),
        ({"policy": "fast"}, TypeError, "pass a RoutingPolicy"),
    ],
)
def test_bad_arguments_leave_the_outputs_untouched(arguments, error, message):
    out = torch.full((2, 2), 7.0), torch.full((2, 2), 7, dtype=torch.int32)
    with pytest.raises(error, match=message):
        tw.route(**{"logits": torch.zeros(2, 8), "k": 2, "out": out, **arguments})
    assert all((each == 7).all() for each in out)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ((torch.zeros(2, 2),), "out holds 1 tensors; it must hold 2"),
        ((torch.zeros(2, 3), torch.zeros(2, 2).int()), r"out\[0\] has shape \[2, 3\]"),
        ((torch.zeros(2, 2), torch.zeros(2, 2)), r"out\[1\] is float32; use int32"),
        ((torch.zeros(2).expand(2, 2), torch.zeros(2, 2).int()), "broadcast"),
    ],
)
def test_bad_outputs(out, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.topk_softmax(torch.zeros(2, 8), 2, out=out)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_groups_are_ranked_although_their_scores_underflow(device, score):
    logits = torch.tensor([[-300.0, -300, -120, -120, 0, 0]], device=device)
    assert tw.route(logits, 4, score=score, groups=3, keep_groups=2)[1].tolist() == [[4, 5, 2, 3]]


def test_an_unfit_output_leaves_the_other_untouched():
    weights, ids = torch.zeros(2, 3, 2), torch.zeros(1, 3, 2, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"out\[1\] is broadcast"):
        tw.topk_softmax(torch.randn(2, 3, 4), 2, out=(weights, ids.expand(2, 3, 2)))
    with torch.inference_mode():
        ids = ids.repeat(2, 1, 1)
    with pytest.raises(ValueError, match=r"out\[1\] was made in inference mode"):
        tw.topk_softmax(torch.randn(2, 3, 4), 2, out=(weights, ids))
    assert not weights.any()
