"""Random layers for the tests."""

import torch

import tilework as tw


def random_experts(count, hidden, intermediate, dtype, device, *, biases=False, layout=None, **keywords):
    def random(*shape, fan_in):
        return torch.empty(shape, dtype=dtype, device=device).normal_(std=max(fan_in, 1) ** -0.5)

    projected = intermediate * (2 if keywords.get("gated", True) else 1)
    tensors = {
        "gate_up": random(count, projected, hidden, fan_in=hidden),
        "down": random(count, hidden, intermediate, fan_in=intermediate),
    }
    if biases:
        tensors["gate_up_bias"] = random(count, projected, fan_in=4)
        tensors["down_bias"] = random(count, hidden, fan_in=4)
    return tw.Experts(**{name: layout(t) if layout else t for name, t in tensors.items()}, **keywords)


def random_tokens(tokens, experts):
    """Inputs and logits."""
    count, hidden, _ = experts.down.shape
    device = experts.down.device
    x = torch.randn(tokens, hidden, device=device, dtype=experts.down.dtype)
    return x, torch.randn(tokens, count, device=device)
