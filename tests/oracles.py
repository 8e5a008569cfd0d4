"""The plain formulas, in float64. They share no code with Tilework."""

import numpy
import torch
import torch.nn.functional as F


def route(logits, k, *, score="softmax", renormalize=False, bias=None, groups=1, keep_groups=1, scale=1.0):
    values = logits.double().cpu()
    scores = (values.sigmoid() if score == "sigmoid" else values.softmax(-1)).numpy()
    biased = scores if bias is None else scores + bias.double().cpu().numpy()
    ranked = (values.numpy() if bias is None else biased).copy()
    tokens, experts = ranked.shape
    if keep_groups < groups:
        worth = numpy.sort(biased.reshape(tokens, groups, experts // groups))[..., -2:].sum(-1)
        dropped = numpy.argsort(-worth, kind="stable")[:, keep_groups:]
        numpy.put_along_axis(ranked.reshape(tokens, groups, -1), dropped[..., None], -numpy.inf, 1)
    ids = numpy.argsort(-ranked, kind="stable")[:, :k]
    weights = numpy.take_along_axis(scores, ids, 1)
    if renormalize:
        weights = weights / weights.sum(-1, keepdims=True)
    return torch.tensor(weights * scale, device=logits.device), torch.tensor(ids, device=logits.device).int()


def swiglu(gate, up):
    return gate / (1 + torch.exp(-gate)) * up


def moe(x, experts, weights, ids, activation=swiglu):
    """`experts` is read only for its tensors and layout flags."""
    out = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for expert in set(ids.flatten().tolist()) & set(range(len(experts.down))):

        def project(rows, weight, bias, expert=expert):
            return F.linear(rows, weight[expert].double(), None if bias is None else bias[expert].double())

        tokens, slots = torch.where(ids == expert)
        hidden = project(x[tokens].double(), experts.gate_up, experts.gate_up_bias)
        if not experts.gated:
            hidden = activation(hidden)
        elif experts.interleaved:
            hidden = activation(hidden[:, 0::2], hidden[:, 1::2])
        else:
            hidden = activation(*hidden.chunk(2, -1))
        routes = project(hidden, experts.down, experts.down_bias)
        out.index_add_(0, tokens, routes * weights[tokens, slots, None].double())
    return out
