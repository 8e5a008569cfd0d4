"""What every rank runs in test_parallel.py."""

import copy
import datetime
import pickle
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import oracles
import tilework as tw
from formats.weights import FOUR_BITS, in_floats, random_weight
from moe.layers import random_experts, random_tokens
from moe.test_low_rank import exact, random_factors
from support import assert_rows_close, gradients
from tilework.moe import exchange, parallel

EXPERTS, HIDDEN, K = 12, 32, 3


def spread(experts, placement):
    held = [expert for expert, rank in enumerate(placement) if rank == dist.get_rank()]
    tensors = {name: tensor[held] for name, tensor in experts.state_dict().items()}
    return tw.ExpertParallel(tw.Experts(**tensors) if held else None, placement)


def matches_one_process(device, dtype, placement, tokens, skew=0.0):
    torch.manual_seed(0)
    experts = random_experts(EXPERTS, HIDDEN, 24, dtype, device, biases=True)
    layer = spread(experts, placement)
    torch.manual_seed(1 + dist.get_rank())
    x, logits = random_tokens(tokens, experts)
    logits[:, :K] += skew
    weights, ids = tw.topk_softmax(logits, K)
    ids[::5, 1], ids[1::7, 0], ids[2::9] = -1, EXPERTS, ids[2::9, :1].clone()  # skipped, and repeated

    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all:
        out = layer(x, weights, ids)
    assert_rows_close(out, oracles.moe(x, experts, weights, ids))
    assert_rows_close(out, tw.fused_moe(x, experts, weights, ids))
    assert torch.equal(layer(x[None], weights[None], ids[None]), out[None])
    visits = sum(len({placement[each] for each in row if 0 <= each < EXPERTS}) for row in ids.tolist())
    assert len(all_to_all.call_args_list[0].args[1]) == visits


def packed_experts_match_one_process(device, format, placement):
    torch.manual_seed(0)
    sides = (2 * 40, HIDDEN), (HIDDEN, 40)
    gate_up, down = (random_weight(format, EXPERTS, *each, group_size=32, device=device) for each in sides)
    held = [expert for expert, rank in enumerate(placement) if rank == dist.get_rank()]
    everyone, layer = (
        tw.Experts(gate_up, down),
        tw.ExpertParallel(tw.Experts(gate_up[held], down[held]), placement),
    )
    torch.manual_seed(1 + dist.get_rank())
    x, logits = random_tokens(20, everyone, torch.float16)
    routes = tw.topk_softmax(logits, K)
    assert_rows_close(layer(x, *routes), oracles.moe(x, in_floats(everyone), *routes))

    torch.manual_seed(0)  # with an adapter, whose gradients add up every rank's tokens
    (x, logits), factors = random_tokens(20, everyone, torch.float32), random_factors(everyone, (0, 2))
    routes, own = tw.topk_softmax(logits, K), slice(dist.get_rank(), None, dist.get_world_size())
    leaves = [each.double() for each in (x, *factors)]
    upstream, expected = gradients(lambda x, *both: exact(x, everyone, (0, 2), both, *routes), leaves)
    x, a, b = (each.requires_grad_() for each in (x[own], *(each[held] for each in factors)))
    layer.local_experts.down_lora = tw.LowRank(a, b, 0.75)
    layer(x, *(each[own] for each in routes)).backward(upstream[own].float())
    for leaf, whole, part in zip((x, a, b), expected, (own, held, held), strict=True):
        torch.testing.assert_close(leaf.grad.double(), whole[part], rtol=1e-4, atol=1e-4)


def disagreements_raise_on_every_rank(device):
    odd, ranks = dist.get_rank() == 1, dist.get_world_size()

    def call(hidden=HIDDEN, k=K, dtype=torch.float32, shift=0, id_dtype=torch.int32):
        experts = random_experts(EXPERTS, hidden, 8, dtype, device)
        x, logits = random_tokens(4, experts)
        weights, ids = tw.topk_softmax(logits, k)
        spread(experts, [(each + shift) % ranks for each in range(EXPERTS)])(x, weights, ids.to(id_dtype))

    for keywords, message in [
        ({"hidden": 16}, "disagree on the hidden size"),
        ({"k": 2}, "disagree on k"),
        ({"dtype": torch.float16}, "disagree on the dtype"),
        ({"shift": 1}, "disagree on expert_ranks"),
        ({"id_dtype": torch.float32}, "ids is float32" if odd else "Rank 1 refused its arguments"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call(**keywords if odd else {})


def misuse_raises(device):
    experts = random_experts(1, HIDDEN, 8, torch.float32, device)
    x, logits = random_tokens(4, experts)
    routes, ranks = tw.topk_softmax(logits, 1), list(range(dist.get_world_size()))
    with pytest.raises(ValueError, match="local_experts holds 1 experts, and expert_ranks places 2"):
        tw.ExpertParallel(experts, ranks * 2)(x, *routes)
    with pytest.raises(ValueError, match="A rank in expert_ranks is 9"):
        tw.ExpertParallel(experts, [*ranks, 9])(x, *routes)
    odd = random_experts(1, HIDDEN, 8, torch.float32, device, gated=False, activation=torch.lgamma).quantize()
    layer = tw.ExpertParallel(odd if dist.get_rank() == 0 else experts, ranks)
    with pytest.raises(NotImplementedError, match="no backward pass, since rank 0 has an activation without"):
        layer(x.requires_grad_(), *routes).sum().backward()


def gradients_match_one_process(device, placement, counts, trains_tokens=True):
    """Every rank knows all ranks' tokens, and checks its own share of each gradient."""
    torch.manual_seed(0)
    experts = random_experts(EXPERTS, HIDDEN, 24, torch.float32, device, biases=True)
    x, logits = random_tokens(sum(counts), experts)
    (weights, ids), upstream = tw.topk_softmax(logits, K), torch.randn_like(x)
    ids[::5, 1] = -1
    names, rank = list(experts.state_dict()), dist.get_rank()

    def exact(x, weights, *tensors):
        stored = SimpleNamespace(**dict(zip(names, tensors, strict=True)), gated=True, interleaved=False)
        return oracles.moe(x, stored, weights, ids)

    _, expected = gradients(exact, [each.double() for each in (x, weights, *experts.buffers())], upstream)
    layer, own = spread(experts, placement), slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    held = [expert for expert, owner in enumerate(placement) if owner == rank]
    inputs = [each[own].requires_grad_(trains_tokens) for each in (x, weights)]
    tensors = [each.requires_grad_() for each in layer.buffers()]
    layer(*inputs, ids[own]).backward(upstream[own])
    for tensor, wanted in zip(inputs if trains_tokens else (), expected, strict=False):
        torch.testing.assert_close(tensor.grad.double(), wanted[own], rtol=1e-4, atol=1e-4)
    for tensor, wanted in zip(tensors, expected[2:], strict=bool(held)):
        torch.testing.assert_close(tensor.grad.double(), wanted[held], rtol=1e-4, atol=1e-4)


def training_step(device):
    """A function of a number. Unless all ranks pass the same, its results are wrong."""
    torch.manual_seed(0)
    experts = random_experts(EXPERTS, HIDDEN, 24, torch.float32, device)
    layer = spread(experts, [expert % dist.get_world_size() for expert in range(EXPERTS)])
    down = layer.local_experts.down.clone()
    torch.manual_seed(1 + dist.get_rank())
    x, logits = random_tokens(9, experts)
    weights, ids = tw.topk_softmax(logits, K)
    exact = oracles.moe(x, experts, weights, ids)
    _, (gradient,) = gradients(lambda x: oracles.moe(x, experts, weights, ids), [x.double()], x.double())

    def step(number, forward=nullcontext, backward=nullcontext, call=layer):
        layer.local_experts.down = down * number
        leaf = x.clone().requires_grad_()
        with forward():
            out = layer(leaf, weights, ids) if call is layer else call(layer, leaf, weights, ids)
        with backward():
            out.backward(x)
        for found, wanted in ((out, exact), (leaf.grad, gradient)):
            torch.testing.assert_close(found.double(), wanted.double() * number, rtol=1e-3, atol=1e-3)

    return step


def an_error_on_one_rank_raises_on_all(device):
    step, culprit = training_step(device), dist.get_world_size() - 1
    is_culprit = dist.get_rank() == culprit

    def failing(owner, name, error):
        if not is_culprit:
            return nullcontext
        if owner is None:  # autograd saves after the last exchange
            return lambda: torch.autograd.graph.saved_tensors_hooks(mock.Mock(side_effect=error), lambda x: x)
        return lambda: mock.patch.object(owner, name, side_effect=error)

    kinds = [  # the culprit's error, and the others'
        (torch.OutOfMemoryError, torch.OutOfMemoryError),
        (KeyError, RuntimeError),
        (KeyboardInterrupt, RuntimeError),
    ]
    places = [
        ("forward", parallel, "rehearse"),
        ("forward", parallel, "renumbered"),  # counting the tokens
        ("forward", torch.Tensor, "new_empty"),  # making room for those that arrive
        ("forward", exchange, "run_experts"),
        ("forward", torch.Tensor, "index_add_"),  # summing what came back
        ("forward", None, None),
        ("backward", exchange, "local_numbers"),
        ("backward", torch.Tensor, "new_empty"),
        ("backward", exchange, "expert_gradients"),
        ("backward", torch.Tensor, "index_add_"),
    ]
    for phase, owner, name in places:
        for own, others in kinds:
            with pytest.raises(
                own if is_culprit else others, match="on purpose" if is_culprit else f"Rank {culprit} "
            ):
                step(1, **{phase: failing(owner, name, own("on purpose"))})
        step(2)

    def checkpointed(layer, *arguments):  # it runs the forward pass again, inside the backward
        return checkpoint(layer, *arguments, use_reentrant=False)

    step(3, call=checkpointed)
    for place in ((exchange, "run_experts"), (exchange, "refuse_second_derivatives")):
        with pytest.raises(torch.OutOfMemoryError):
            step(4, backward=failing(*place, torch.OutOfMemoryError()), call=checkpointed)
        step(5, call=checkpointed)
    step(6, call=lambda layer, *arguments: torch.compile(layer, backend="eager")(*arguments))


def a_skipped_backward_pass_raises_on_all(device):
    step = training_step(device)

    @contextmanager
    def a_forward_pass_first():
        step(1)
        yield

    with pytest.raises(RuntimeError, match="Rank 0 is in ExpertParallel's backward pass"):
        step(1, backward=a_forward_pass_first if dist.get_rank() == 1 else nullcontext)
    step(2)


def copies_work(device):
    experts = random_experts(1, HIDDEN, 8, torch.float32, device)
    ranks = list(range(dist.get_world_size()))
    x = random_tokens(4, experts)[0]
    routes = tw.topk_softmax(torch.randn(4, len(ranks), device=device), 1)
    default, own = (tw.ExpertParallel(experts, ranks, each) for each in (dist.group.WORLD, dist.new_group()))
    expected = default(x, *routes)
    for layer in (copy.copy(own), copy.deepcopy(own), pickle.loads(pickle.dumps(default))):
        assert torch.equal(layer(x, *routes), expected)
    assert copy.deepcopy(own).local_experts is not experts
    with pytest.raises(TypeError, match="save its state_dict"):
        pickle.dumps(own)


if __name__ == "__main__":
    backend = sys.argv[1]
    device = "cuda" if backend == "nccl" else "cpu"
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=120))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    blocks = [expert * ranks // EXPERTS for expert in range(EXPERTS)]
    scattered = [expert * 7 // 3 % ranks for expert in range(EXPERTS)]

    if ranks > 1:
        disagreements_raise_on_every_rank(device)
        a_skipped_backward_pass_raises_on_all(device)
    an_error_on_one_rank_raises_on_all(device)
    misuse_raises(device)
    copies_work(device)
    matches_one_process(device, torch.float32, blocks, tokens=40)
    matches_one_process(device, torch.bfloat16, scattered, tokens=40)
    matches_one_process(device, torch.float32, blocks, tokens=40, skew=20.0)
    matches_one_process(device, torch.float32, scattered, tokens=13 * rank)
    matches_one_process(device, torch.float32, [ranks - 1] * EXPERTS, tokens=40)
    matches_one_process(device, torch.float32, blocks, tokens=0)
    for format in (*FOUR_BITS, "bf12"):
        packed_experts_match_one_process(device, format, scattered)
    gradients_match_one_process(device, scattered, [30, 0, 7, 11][:ranks])
    gradients_match_one_process(device, [ranks - 1] * EXPERTS, [9] * ranks, trains_tokens=False)
    dist.destroy_process_group()
    print("passed")
