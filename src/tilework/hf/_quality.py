"""Compare a model's predictions before and after a change, without keeping a second model or its logits."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

_ROWS_AT_ONCE = 64  # of a vocabulary's width, in float32


@dataclass(frozen=True)
class Quality:
    tokens: int
    kl: float  # mean KL divergence of the next-token distributions from the original's, in nats
    top1_agreement: float
    perplexity_before: float
    perplexity_after: float


def final_states(model: PreTrainedModel, windows: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """What the output layer is given for each window."""
    states: list[torch.Tensor] = []

    def keep(module: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        states.append(inputs[0])
        return inputs[0][:, :1]

    with model.get_output_embeddings().register_forward_pre_hook(keep):
        for window in windows:
            model(window[None], use_cache=False)
    return states


def compare(model: PreTrainedModel, windows: Iterable[torch.Tensor], states: list[torch.Tensor]) -> Quality:
    """The old states join the new as a batch, so that the model's own last steps make logits of both."""
    totals, tokens, earlier = torch.zeros(4, dtype=torch.float64), 0, iter(states)
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: torch.cat([next(earlier), inputs[0]])):
        for window in windows:
            logits, following = model(window[None], use_cache=False).logits[:, :-1], window[1:]
            for some, truth in zip(
                logits.split(_ROWS_AT_ONCE, 1), following.split(_ROWS_AT_ONCE), strict=True
            ):
                totals += _sums(some, truth).cpu()
            tokens += len(following)
    kl, agreement, before, after = (totals / tokens).tolist()
    return Quality(tokens, kl, agreement, math.exp(before), math.exp(after))


def _sums(logits: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    before, after = logits.float().log_softmax(-1)
    kl = (before.exp() * (before - after)).sum()
    agreement = (before.argmax(-1) == after.argmax(-1)).sum()
    surprise = (torch.nn.functional.nll_loss(each, truth, reduction="sum") for each in (before, after))
    return torch.stack([kl, agreement, *surprise])
