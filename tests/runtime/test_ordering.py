"""What the PTX shows of memory ordering, which no run can prove: a race may simply not be lost."""

import re
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import tilework as tw
from moe.layers import eight_bit, random_experts, random_tokens
from ops.gemm.paths import factors
from tilework import extend
from tilework.compat import vllm
from tilework.runtime.compiler import compile_launch
from tilework.runtime.gpu import named_gpu

# What a launch may touch before its wait, by the launch's name.
EARLY = {
    # The tokens are quantised beside the routing. It starts once the kernel before it has passed its own
    # wait, so the caller's tensors are final, and the workspace that it fills is not the routing's.
    "quantise for gate and up": {
        "x",
        "experts.gate_up_smooth",
        "codes for gate and up",
        "scales for gate and up",
    },
    # It starts once the first product has passed its wait, so the routing is done.
    "down and sum": {"ids", "weights", "experts.down_scale"},
}

_GLOBAL_ACCESS = re.compile(r"(ld|ldu|st|atom|red|cp|prefetch|tensormap)\b(?!\.(param|shared|local|const))")
_REGISTER = re.compile(r"%\w+")


def touched_before_the_wait(ptx):
    """The numbers of the parameters whose memory some path from the entry reaches without a wait."""
    body = re.sub(r"//.*|^\s*\.(loc|pragma)\b.*", "", ptx[ptx.index(".entry") :], flags=re.MULTILINE)
    lines = [each.strip("{} \t\n") for each in re.split(r";|(?<=:)\n", body.partition("\n{")[2])]
    labels = {line[:-1]: place for place, line in enumerate(lines) if line.endswith(":")}
    early, pending = set(), [0]
    while pending:
        if (place := pending.pop()) in early or lines[place].startswith("griddepcontrol.wait"):
            continue
        early.add(place)
        jumps = re.search(r"\b(bra|branchtargets)\b", lines[place])
        pending += [labels[name] for name in re.findall(r"\$L_\w+", lines[place]) if jumps and name in labels]
        if not re.match(r"(bra|brx|ret|exit)\b", lines[place]):
            pending.append(place + 1)

    instructions = [re.sub(r"^@!?%?\w+\s+", "", lines[place]) for place in sorted(early)]
    sources, touched = {}, set()
    for line in 2 * instructions:  # twice, for what a loop carries
        if _GLOBAL_ACCESS.match(line) and not re.match(r"cp\.async\.(bulk\.)?(commit|wait|mbarrier)", line):
            registers = _REGISTER.findall(" ".join(re.findall(r"\[.*?\]", line, re.DOTALL)))
            touched |= set().union(*(sources.get(each, ()) for each in registers)) or {None}
        elif registers := _REGISTER.findall(line):
            own = {int(number) for number in re.findall(r"_param_(\d+)", line)}
            sources[registers[0]] = own.union(*(sources.get(each, ()) for each in registers))
    return touched


def early_buffers(launch, gpu):
    kernel = compile_launch(launch, gpu)
    assert "griddepcontrol.wait" in kernel.asm["ptx"]

    def parameters(value, kind):
        if isinstance(kind, tuple):
            return [name for pair in zip(value, kind, strict=True) for name in parameters(*pair)]
        if kind.startswith("tensordesc"):  # the descriptor, then its shape and strides
            return [value.buffer.name] + [""] * 2 * value.buffer.ndim
        return [] if kind == "constexpr" else [getattr(value, "name", "")]

    arguments = {**launch.arguments, "OVERLAP": True}
    names = [name for key, kind in kernel.src.signature.items() for name in parameters(arguments[key], kind)]
    touched = touched_before_the_wait(kernel.asm["ptx"])
    return {"an unknown address" if each is None else names[each] for each in touched} - {""}


def calls():
    experts = random_experts(16, 512, 256, torch.bfloat16, "meta")
    smoothed = eight_bit(16, 512, 256, torch.int8, "meta", smooth="shared")
    by_expert = eight_bit(16, 512, 256, torch.int8, "meta", smooth="expert")
    x, logits = random_tokens(40000, experts)
    yield tw.moe_layer, x[:1], logits[:1], smoothed, 4
    yield tw.moe_layer, x[:16], logits[:16], by_expert, 4
    yield tw.moe_layer, x[:400], logits[:400], eight_bit(16, 2048, 2048, torch.int8, "meta"), 4
    weight_only, order = experts.quantize("int4"), torch.empty(16, 512, dtype=torch.int32, device="meta")
    yield (
        tw.moe_layer,
        x[:16],
        logits[:16],
        tw.Experts(weight_only.gate_up, weight_only.down, gate_up_order=order),
        4,
    )
    yield (
        tw.moe_layer,
        x[:1],
        logits[:1],
        random_experts(16, 4096, 256, torch.bfloat16, "meta").quantize("mxfp4"),
        4,
    )
    yield tw.topk_softmax, logits, 4
    yield vllm.moe_align_block_size, logits.int(), 64, 16
    yield tw.multi_reduce, x, ["sum"], 0
    yield tw.gemm, *factors(16, 256, 8192, device="meta")


def test_no_kernel_touches_memory_before_its_wait():
    kernels, seen_early = set(), set()
    for function, x, *rest in calls():
        x = x.new_empty(len(x), rest[1].down.shape[1]) if function is tw.moe_layer else x
        plan = tw.explain(function, x, *rest, gpu="h100")
        for launch in (each for each in plan.launches if each.overlap):
            kernels.add(launch.kernel.fn.__name__)
            seen_early |= (early := early_buffers(launch, plan.gpu))
            assert early <= EARLY.get(launch.name, set()), launch.name
    assert seen_early == set().union(*EARLY.values())
    source = "".join(path.read_text() for path in Path(tw.__file__).parent.rglob("*.py"))
    assert kernels == set(re.findall(r"def (\w+_kernel)\([^)]*\bOVERLAP\b", source)) - {
        "await_previous_kernel"
    }


@triton.jit
def hasty_kernel(early, late, count, OVERLAP: tl.constexpr):
    if count > 2:
        tl.store(early + count, 1)
    extend.await_previous_kernel(OVERLAP)
    tl.store(late, 1)


def test_an_early_access_is_seen():
    arguments = {name: extend.Buffer.dense(name, (8,), torch.int32) for name in ("early", "late")}
    launch = extend.Launch("hasty", hasty_kernel, 1, arguments | {"count": 3}, overlap=True)
    assert early_buffers(launch, named_gpu("h100")) == {"early"}


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_wgmma_reads_gathered_rows_behind_a_proxy_fence(dtype):
    experts = eight_bit(16, 2048, 2048, dtype, "meta")
    plan = tw.explain(tw.moe_layer, *random_tokens(400, experts, torch.bfloat16), experts, 4, gpu="h100")
    (launch,) = (each for each in plan.launches if each.name == "gate and up")
    ptx = compile_launch(launch, plan.gpu).asm["ptx"]
    assert "cp.async.cg" in ptx
    between = [each.partition("wgmma.mma_async") for each in ptx.split("mbarrier.try_wait")[1:]]
    fenced = ["fence.proxy.async" in before for before, found, _ in between if found]
    assert len(fenced) == 2 and all(fenced)
