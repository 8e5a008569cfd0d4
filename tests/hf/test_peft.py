"""PEFT on models that run on Tilework, against stock PEFT on eager experts. See docs/lora.md."""

import contextlib
import copy
import logging
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from packaging.version import Version
from transformers.integrations.peft import MIN_PEFT_VERSION

import tilework as tw
import tilework.hf
from hf import layouts
from hf.families import CLASSES, EXPERTS, HIDDEN, tiny_experts
from hf.layouts.families import granite_one_by_one
from hf.models import VOCABULARY, tiny_model
from moe.test_parallel import torchrun
from tilework.hf._experts import ModelExperts, experts_names
from tilework.hf._hook import read_experts
from tilework.moe.quantize import quantized

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:Merging rounds", "ignore:Could not find a config file")

TOKENS = torch.randint(VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(0))
BOTH = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
# It allows one adapter of parameters, and cannot load any onto a family whose experts transformers stacks.
not_oldest = pytest.mark.skipif(peft.__version__ == "0.19.1", reason="stock PEFT 0.19.1 fails too")


def gpt_oss_one_by_one(tensors):
    """As GPTQModel stores it, with gate and up apart."""
    split = {}
    for key, tensor in tensors.items():
        if not (found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", key)):
            split[key] = tensor
            continue
        names, ending = found[2].split("_"), "bias" if found[3] else "weight"
        for expert, rows in enumerate(tensor if found[3] else tensor.mT):
            for place, name in enumerate(names):
                split[f"{found[1]}.{expert}.{name}_proj.{ending}"] = rows[place :: len(names)]
    return split


CASES = layouts.CASES | {
    "act-order": replace(layouts.CASES["gptq-act-order"], family="granitemoe", naming=granite_one_by_one),
    "gpt-oss-split": replace(layouts.CASES["gptq-v2-4"], family="gpt_oss", naming=gpt_oss_one_by_one),
    "gpt-oss-act-order": replace(
        layouts.CASES["gptq-act-order"], family="gpt_oss", naming=gpt_oss_one_by_one
    ),
}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Gives a new copy of a case's model on Tilework, and of its equal in floats on eager experts."""
    known = {}

    def pair(name):
        if name not in known:
            case, folder = CASES[name.removesuffix(" in floats")], tmp_path_factory.mktemp("model")
            plain = layouts.write(folder, case)
            known[name] = (
                tilework.hf.load(plain if name.endswith(" in floats") else folder, dtype=torch.float32),
                transformers.AutoModelForCausalLM.from_pretrained(plain, experts_implementation="eager"),
            )
        return copy.deepcopy(known[name])

    return pair


@pytest.fixture(params=["act-order in floats", "act-order"], ids=["floats", "int4"])
def pair(request, opened):
    return opened(request.param)


def lora(targets=BOTH, **settings):
    """B is random too, so that A has a gradient."""
    usual = {"r": 4, "lora_alpha": 6, "target_modules": [], "init_lora_weights": False}
    return peft.LoraConfig(target_parameters=targets, **usual | settings)


def adapted(model, config=None):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config or lora())


@contextlib.contextmanager
def without_sums_of_weights():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(peft.tuners.lora.ParamWrapper, "_activate_lora")
        yield


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device), use_cache=False).logits.cpu()


def step(model):
    """The loss, and the gradient of everything that trains."""
    model.zero_grad()
    tokens = TOKENS.to(model.device)
    (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
    return {"loss": loss.detach()} | {
        key: each.grad for key, each in model.named_parameters() if each.requires_grad
    }


def assert_close(actual, expected, tolerance=1e-4, name=""):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key in expected:
            assert_close(actual[key], expected[key], tolerance, key)
    else:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
        assert expected.any() and (actual.cpu() - expected).norm() <= tolerance * expected.norm(), name


def assert_trains_alike(ours, stock, tolerance=1e-4):
    expected = step(stock)
    with without_sums_of_weights():
        assert_close(step(ours), expected, tolerance)


class Holder(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, *routes):
        return self.experts(*routes)


def routes(hidden=HIDDEN):
    weights, ids = torch.rand(24, EXPERTS).topk(2)
    return torch.randn(24, hidden).requires_grad_(), ids, weights.requires_grad_()


@pytest.mark.parametrize("name", CLASSES)
def test_a_family_matches_stock(name):
    module, (x, ids, weights) = tiny_experts(name), routes()
    # Quantised experts assume this order, which decides the keys of an adapter's file.
    assert [key for key, _ in module.named_parameters() if key.endswith("_proj")][-1] == "down_proj"
    model = adapted(Holder(module))

    def results(implementation):
        module.config._experts_implementation = implementation
        leaves = {key: each for key, each in model.named_parameters() if each.requires_grad}
        assert len(leaves) == 4
        leaves |= {"x": x, "weights": weights}
        loss = model(x, ids, weights).square().mean()
        return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True), loss=loss)

    expected = results("eager")
    with without_sums_of_weights():
        assert_close(results("tilework"), expected, 1e-5)


def check_both_ways(ours, stock, folder):
    """A float model's adapter loads whole and trains alike. After a step, it loads back into stock."""
    stock = adapted(stock, lora(target_modules=["q_proj"]))
    stock.save_pretrained(folder / "stock")
    ours = peft.PeftModel.from_pretrained(ours, folder / "stock", is_trainable=True)
    assert_trains_alike(ours, stock)
    torch.optim.SGD(ours.parameters(), 0.1).step()
    ours.save_pretrained(folder / "ours")
    assert_close(logits(ours), logits(peft.PeftModel.from_pretrained(stock.unload(), folder / "ours")))


@pytest.mark.no_interpreter
@pytest.mark.parametrize("name", ["act-order in floats", "act-order", "gpt-oss in floats", "gpt-oss"])
def test_a_model_matches_stock(opened, name, device, tmp_path):
    ours, stock = opened(name)
    check_both_ways(ours.to(device), stock, tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "gpt-oss-split",
        "gpt-oss-act-order",
        pytest.param("gptq-act-order-ungated", marks=not_oldest),
        "granite-one-by-one-int4",
        pytest.param("ct-mixed-layers", marks=not_oldest),
    ],
)
def test_other_checkpoints_match_stock_once_saved_again(opened, name, tmp_path):
    ours, stock = opened(name)
    assert isinstance(ours.get_submodule(experts_names(ours)[-1]), ModelExperts)
    assert_trains_alike(*map(adapted, opened(name)))
    ours.save_pretrained(tmp_path / "model")
    check_both_ways(tilework.hf.load(tmp_path / "model"), stock, tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"targets": ["down_proj"], "r": 1},
        {"targets": ["layers.1.block_sparse_moe.experts.gate_up_proj"], "use_rslora": True},
        {"targets": [*BOTH, "router.weight"], "rank_pattern": {"down_proj": 3}},
        {"targets": None, "target_modules": ["q_proj"]},
    ],
    ids=["down", "gate_up", "router", "attention"],
)
def test_other_targets(pair, settings):
    ours, stock = (adapted(each, lora(**copy.deepcopy(settings))) for each in pair)
    assert_close(step(ours), step(stock))


def test_names_of_single_experts_become_targets(opened):
    names = ["gate_proj", "up_proj", "down_proj"]
    assert_trains_alike(
        *(adapted(each, lora(None, target_modules=names)) for each in opened("gptq-act-order"))
    )


@pytest.mark.skipif(Version(peft.__version__) < Version(MIN_PEFT_VERSION), reason="transformers refuses it")
def test_transformers_adds_saves_and_loads_adapters(pair, tmp_path):
    ours, stock = pair
    again = copy.deepcopy(ours)
    for model in pair:
        torch.manual_seed(1)
        model.add_adapter(lora())
    assert_trains_alike(ours, stock)
    ours.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has an adapter"):
        tilework.hf.save(ours, tmp_path / "whole")
    again.load_adapter(str(tmp_path))
    with without_sums_of_weights():
        assert torch.equal(logits(again), logits(ours))


def test_an_adapter_loads_with_little_memory(pair, tmp_path):
    (stock := adapted(pair[1])).save_pretrained(tmp_path)
    ours = peft.PeftModel.from_pretrained(pair[0], tmp_path, low_cpu_mem_usage=True)
    assert_close(logits(ours), logits(stock))


def test_the_base_model_keeps_its_tensors(pair):
    model = pair[0]
    before, parameters = copy.deepcopy(model.state_dict()), {id(each) for each in model.parameters()}
    step(model := adapted(model))
    assert {id(each) for key, each in model.named_parameters() if "lora_" not in key} == parameters
    torch.testing.assert_close(model.unload().state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("setting", "value"), [("use_dora", True), ("lora_dropout", 0.1)])
def test_peft_still_refuses(pair, setting, value):
    keys = list(pair[0].state_dict())
    with pytest.raises(ValueError, match=f"does not work with {setting}"):
        adapted(pair[0], lora(**{setting: value}))
    assert list(pair[0].state_dict()) == keys


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"modules_to_save": ["experts"]},
            "modules_to_save has 'experts', which holds the quantised experts",
        ),
        ({"modules_to_save": ["lm_head", "mlp"]}, "modules_to_save has 'mlp'"),
        ({"targets": [*BOTH, "experts.down_proj_bias"]}, "target_parameters has 'experts.down_proj_bias'"),
        ({"targets": [*BOTH, "gate_up_proj_bias"]}, "the biases of quantised experts take no adapter"),
    ],
)
def test_what_cannot_train_on_quantised_experts_is_refused(opened, settings, message):
    model, _ = opened("gpt-oss-split")
    before = logits(model), list(model.state_dict())
    with pytest.raises(ValueError, match=message):
        adapted(model, lora(**settings))
    assert torch.equal(logits(model), before[0]) and list(model.state_dict()) == before[1]


def test_preparing_for_kbit_training_turns_on_checkpointing_and_keeps_the_dtype(opened):
    model = peft.prepare_model_for_kbit_training(opened("act-order")[0].bfloat16())
    assert model.is_gradient_checkpointing and model.dtype == torch.bfloat16
    adapted(model).train()(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    assert all(each.grad.any() for each in model.parameters() if each.requires_grad)


def test_mixed_batches_are_still_refused(pair):
    with pytest.raises(ValueError, match="does not support mixed"):
        adapted(pair[0]).eval()(TOKENS, adapter_names=["default", "__base__"])


def test_disabling(pair):
    base = logits(pair[0])
    with (model := adapted(pair[0])).disable_adapter():
        assert torch.equal(logits(model), base)
    assert not torch.allclose(logits(model), base, atol=1e-2)


@not_oldest
def test_switching_and_adding_up(pair):
    ours, stock = models = [adapted(each) for each in pair]
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", lora(r=3))
    for active in (["other"], ["default", "other"], ["default"]):
        for model in models:
            model.base_model.set_adapter(active)
        assert_trains_alike(ours, stock)


@pytest.mark.parametrize("name", ["act-order in floats", "gptq-act-order-8", "gpt-oss-act-order"])
def test_merging_unmerging_and_saving(opened, name, tmp_path):
    base = logits(model := opened(name)[0])
    expected = logits(model := adapted(model))
    model.merge_adapter()
    merged = logits(model)
    share = {"gptq-act-order-8": 0.1, "gpt-oss-act-order": 0.8}.get(name, 1e-4)
    assert (merged - expected).norm() < share * (base - expected).norm()
    with model.disable_adapter():  # which unmerges
        assert_close(logits(model), base, 1e-5 if name.endswith("floats") else 0)
    assert_close(logits(model), expected)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_close(logits(tilework.hf.load(tmp_path)), merged)


def quantized_holder(scheme, **settings):
    """Its inputs have outliers, so that any smoothing is far from one."""
    model = tiny_model("mixtral", hidden_size=160, intermediate_size=192, num_hidden_layers=1)
    weights, (x, ids, routing) = read_experts(model.model.layers[0].mlp.experts), routes(160)
    x = x.detach() * torch.logspace(-1.5, 0, 160)
    (stats := tw.Calibration(ModelExperts(weights))).observe(x.repeat(8, 1), ids.repeat(8, 1))
    return Holder(ModelExperts(quantized(weights, scheme, stats, 0.5, **settings))), (
        x,
        ids,
        routing.detach(),
    )


@pytest.mark.parametrize(
    ("scheme", "settings", "tolerance"),
    [
        ("int8", {}, 0.04),
        ("int8", {"per_expert": True, "group_size": 32}, 0.04),
        ("fp8-block", {}, 0.12),
        ("fp8-weights", {}, 0.08),
        ("bf12", {}, 0.01),
        ("int4", {"zero_point": True, "group_size": 64}, 0.25),
        ("mxfp4", {}, 0.3),
        ("nvfp4", {}, 0.25),
    ],
)
@torch.no_grad()
def test_merging_keeps_the_format_and_says_what_it_loses(scheme, settings, tolerance, caplog):
    holder, inputs = quantized_holder(scheme, **settings)
    before, base = copy.deepcopy(holder.state_dict()), holder(*inputs)
    expected = (model := adapted(holder, lora(lora_alpha=256)))(*inputs)
    assert (expected - base).norm() > 0.5 * expected.norm()
    with pytest.warns(UserWarning, match="Merging rounds the experts to"), caplog.at_level(logging.INFO):
        model.merge_adapter()
    assert re.search(r"down kept (9\d|10\d)% of the update", caplog.text)
    assert_close(model(*inputs), expected, tolerance)
    model.unmerge_adapter()
    assert torch.equal(model(*inputs), expected)
    after = model.merge_and_unload().state_dict()
    assert {key: (each.shape, each.dtype) for key, each in after.items()} == {
        key: (each.shape, each.dtype) for key, each in before.items()
    }


@pytest.mark.no_interpreter
@pytest.mark.parametrize("scheme", ["int4", "mxfp4", "nvfp4", "int8-weights", "fp8-weights"])
@torch.no_grad()
def test_merging_keeps_an_update_far_below_a_step(scheme, device):
    """On average, and with less error than rounding anew. The first expert's is too large for that."""
    holder = quantized_holder(scheme)[0].to(device)
    model = adapted(holder, lora(["down_proj"], lora_alpha=0.4 if "8" in scheme else 4))
    wrapper, experts = holder.experts, holder.experts.base_layer
    wrapper.lora_A["default"].weight[:4] *= 200
    update, before, state = (
        wrapper.get_delta_weight("default"),
        experts.down.dequantize(),
        torch.get_rng_state(),
    )
    model.merge_adapter()
    change = experts.down.dequantize() - before
    kept = (change * update).sum((1, 2)) / update.square().sum((1, 2))
    assert ((kept - 1).abs() < 0.15).all(), kept
    assert 0 < (change[1:] != 0).float().mean() < 0.3
    assert torch.equal(torch.get_rng_state(), state)


@torch.no_grad()
def test_a_blank_or_broken_adapter_merges_nothing():
    holder, inputs = quantized_holder("int4")
    base, model = holder(*inputs), adapted(holder, lora(init_lora_weights=True))
    model.merge_adapter()
    assert torch.equal(model(*inputs), base)
    model.unmerge_adapter()
    with pytest.warns(UserWarning, match="Already unmerged"):
        model.unmerge_adapter()
    holder.experts.lora_B["default"].weight[0, -1] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        model.merge_adapter()
    assert torch.equal(model.unload()(*inputs), base)


@pytest.mark.no_interpreter
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(pair, reentrant, device):
    pair[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours, stock = (adapted(each).train() for each in pair)
    assert_trains_alike(ours.to(device), stock)


@pytest.mark.no_interpreter
def test_autocast(pair, device):
    ours, stock = (adapted(each).base_model.model.model.layers[0].block_sparse_moe.experts for each in pair)
    inputs, results = routes(64), []
    for module, place in ((ours.to(device), device), (stock, "cpu")):
        with torch.autocast(device.type, torch.bfloat16, enabled=module is ours):
            out = module(*(each.to(place) for each in inputs))
        out.square().sum().backward()
        results.append({key: each.grad for key, each in module.named_parameters() if each.requires_grad})
        results[-1]["out"] = out.detach()
    assert_close(*results, 0.03)


def test_compiling_needs_no_graph_break(pair):
    experts = adapted(pair[0]).base_model.model.model.layers[0].block_sparse_moe.experts
    inputs, factors = routes(64), [each for each in experts.parameters() if each.requires_grad]
    actual, expected = (
        torch.autograd.grad(each(*inputs).square().sum(), factors)
        for each in (torch.compile(experts, fullgraph=True, backend="aot_eager"), experts)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("processes", "backend"), [(2, "gloo"), pytest.param(1, "nccl", marks=pytest.mark.gpu)]
)
def test_fsdp2(processes, backend, tmp_path):
    folders = tmp_path, layouts.write(tmp_path, CASES["act-order"])
    assert torchrun(processes, "-m", "hf.sharded", backend, *folders).count("passed") == processes


def test_trainer_matches_stock_and_resumes(pair, tmp_path):
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(VOCABULARY, (8, 6))]

    def trained(model, folder, resume=None):
        settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.1}
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            use_cpu=True,
            optim="sgd",
            gradient_checkpointing=True,
            report_to=[],
            **settings,
        )
        model = adapted(copy.deepcopy(model), lora(init_lora_weights=True))
        transformers.Trainer(model, arguments, train_dataset=rows).train(resume)
        return peft.get_peft_model_state_dict(model)

    expected = trained(pair[1], "stock")
    with without_sums_of_weights():
        assert_close(whole := trained(pair[0], "ours"), expected)
        assert_close(trained(pair[0], "resumed", str(tmp_path / "ours/checkpoint-2")), whole, 0)


_FIRST_PEFT = """
import peft, torch, transformers
sizes = dict(vocab_size=8, hidden_size=32, intermediate_size=8, num_hidden_layers=1)
model = transformers.AutoModelForCausalLM.from_config(transformers.GraniteMoeConfig(**sizes))
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=[], target_parameters=["down_proj"]))
import tilework.hf
model.set_experts_implementation("tilework")
del peft.tuners.lora.ParamWrapper._activate_lora
model(torch.tensor([[1, 2]]))
"""


@pytest.mark.parametrize(
    "source",
    [_FIRST_PEFT, "import sys; sys.modules['peft'] = None; import tilework.hf"],
    ids=["first", "absent"],
)
def test_peft_may_come_first_or_never(source):
    subprocess.run([sys.executable, "-c", source], check=True)
