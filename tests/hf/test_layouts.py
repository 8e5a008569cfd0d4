"""Every layout of other tools, against stock transformers on the weights that the files stand for."""

import pytest
import torch
import transformers

import oracles
import tilework as tw
import tilework.hf
from hf import layouts
from hf.models import VOCABULARY, hooked_modules
from tilework.hf._layouts import gptq
from tilework.serving._checkpoint import Checkpoint

CASES = layouts.CASES | layouts.PUBLISHED
TOKENS = torch.randint(VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(0))


def formats_of(experts):
    def one(weight):
        bare = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}
        return weight.format if isinstance(weight, tw.Weight) else bare.get(weight.dtype, "float")

    return (
        (one(experts.gate_up), one(experts.down)) if isinstance(experts, tw.Experts) else ("float", "float")
    )


def assert_same_experts(ours, stock, is_dynamic, device):
    """Each expert gets tokens of its own, so that none hides behind the others."""
    count, hidden = stock.down_proj.shape[0], stock.down_proj.shape[2 if stock.is_transposed else 1]
    inputs = (
        torch.randn(4 * count, hidden),
        torch.arange(4 * count)[:, None] % count,
        torch.ones(4 * count, 1),
    )
    actual, expected = ours(*(each.to(device) for each in inputs)).cpu(), stock(*inputs)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    if not (is_dynamic and isinstance(ours, tw.Experts)):
        assert errors.max() < 1e-5
        return
    # Rounding the activations, which stock does not, costs 1% twice in int8 and 3% twice in fp8.
    assert 1e-4 < errors.mean() < (0.03 if formats_of(ours)[1] == "int8" else 0.09)
    first = stock.gate_up_proj if stock.has_gate else stock.up_proj
    for role, weight in (("gate_up", first), ("down", stock.down_proj)):
        held = oracles.dequantized(getattr(ours, role), getattr(ours, f"{role}_scale")).float().cpu()
        torch.testing.assert_close(held, weight.mT if stock.is_transposed else weight, rtol=1e-6, atol=0)


@pytest.mark.no_interpreter
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_checkpoint_matches_stock_and_survives_saving(tmp_path, name, device):
    case = CASES[name]
    plain = layouts.write(tmp_path, case)
    ours = tilework.hf.load(tmp_path, dtype=torch.float32, device=device)
    family = getattr(transformers, type(ours).__name__)
    stock, faults = family.from_pretrained(plain, experts_implementation="eager", output_loading_info=True)
    assert not any(faults.values()) and stock.dtype == torch.float32
    names = [name for name, module in stock.named_modules() if module in hooked_modules(stock)]
    assert [formats_of(ours.get_submodule(each)) for each in names] == list(case.formats.values())

    theirs = stock.state_dict()
    for key, tensor in ours.state_dict().items():
        if not key.startswith(tuple(f"{each}." for each in names)):
            torch.testing.assert_close(tensor.cpu(), theirs[key], rtol=1e-6, atol=0)
    for each in names:
        assert_same_experts(ours.get_submodule(each), stock.get_submodule(each), case.dynamic, device)
    logits = ours(TOKENS.to(device), use_cache=False).logits
    if not case.dynamic:
        expected = stock(TOKENS, use_cache=False).logits
        assert (logits.cpu() - expected).norm() < 1e-4 * expected.norm()
    assert ours.num_parameters() == stock.num_parameters()

    ours.save_pretrained(tmp_path / "again")
    again = family.from_pretrained(tmp_path / "again", experts_implementation="tilework").to(device)
    assert torch.equal(again(TOKENS.to(device), use_cache=False).logits, logits)


@pytest.mark.gpu
def test_experts_are_read_on_the_callers_stream(tmp_path, monkeypatch):
    """The readers have threads of their own, and nothing else orders their work with the caller's."""
    streams, convert = set(), gptq.integer_weight
    monkeypatch.setattr(
        gptq, "integer_weight", lambda *args: streams.add(torch.cuda.current_stream()) or convert(*args)
    )
    layouts.write(tmp_path, case := CASES["gptq-v1-4"])
    source = Checkpoint(str(tmp_path), case.dtype, {})
    with torch.cuda.stream(side := torch.cuda.Stream()):
        for name, tensors in source.layers.items():
            list(source.read(name, tensors, [0, 1], torch.device("cuda", 0)))
    assert streams == {side}
