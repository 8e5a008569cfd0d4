"""The layer in plain PyTorch. It shares no code with Tilework's operators, so it can judge them."""

import torch
import torch.nn.functional as F

from tilework.bench.layer.cases import Weights
from tilework.bench.timing import Check, relative_error

_CHECKED_TOKENS = 256
# Right layers stay under 0.007 in bf16, which rounds between the two projections.
_TOLERANCES = {torch.bfloat16: 0.02, torch.float32: 1e-4}


def plain_routing(logits: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    shares, ids = logits.softmax(-1).topk(k)
    return shares / shares.sum(-1, keepdim=True), ids


def plain_layer(x: torch.Tensor, logits: torch.Tensor, weights: Weights, k: int) -> torch.Tensor:
    """Loop over the experts in use, computing in x's dtype."""
    shares, ids = plain_routing(logits, k)
    shares = shares.to(x.dtype)
    output = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        gate, up = F.linear(x[tokens], weights.gate_up[expert].to(x.dtype)).chunk(2, -1)
        routes = F.linear(F.silu(gate) * up, weights.down[expert].to(x.dtype))
        output.index_add_(0, tokens, routes * shares[tokens, slots, None])
    return output


def check_against_float64(x: torch.Tensor, logits: torch.Tensor, weights: Weights, k: int) -> Check:
    """Compare tokens spread evenly from the first to the last."""
    rows = torch.linspace(0, len(x) - 1, min(len(x), _CHECKED_TOKENS), dtype=torch.float64)
    rows = rows.round().long().to(x.device)
    expected = plain_layer(x[rows].double(), logits[rows].double(), weights, k)
    return Check(lambda output: relative_error(output[rows], expected), _TOLERANCES[x.dtype])
