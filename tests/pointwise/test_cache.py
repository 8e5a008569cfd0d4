"""A changed capture is never missed, in eager calls or under torch.compile."""

import functools
import gc
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from tilework.pointwise import Program, trace, tracer
from tilework.runtime.errors import TraceError

ONE = (torch.float32,)
FACTOR = 1.0


def times_global(x):
    return x * FACTOR


def times_attribute(x, owner):
    return x * owner.factor


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.act = nn.LeakyReLU(1.0)
        self.factor = 1.0

    def apply_gate(self, x):
        return self.act(x) * self.factor

    def forward(self, x):
        return self.apply_gate(x * self.weight)


class GlobalScale(nn.Module):
    def forward(self, x):
        return self.scale(x)

    def scale(self, x):
        return x * FACTOR


class Inherited(GlobalScale):
    def scale(self, x):
        return super().scale(x)


def set_global(value):
    sys.modules[__name__].FACTOR = value


# Each returns a function that multiplies negative numbers by a factor, and a way to set that factor.
def a_global():
    return times_global, set_global


def a_global_of_a_helper():
    return lambda x: sum(times_global(y) for y in [x]), set_global


def a_global_behind_super():
    return Inherited().scale, set_global


def a_global_of_a_module():
    return nn.Sequential(GlobalScale()), set_global


def a_closure_cell():
    factor = 1.0

    def assign(value):
        nonlocal factor
        factor = value

    return lambda x: x * factor, assign


def a_default():
    def fn(x, factor=1.0):
        return x * factor

    return fn, lambda value: setattr(fn, "__defaults__", (value,))


def a_partial():
    fn = functools.partial(F.leaky_relu, negative_slope=1.0)
    return fn, lambda value: fn.keywords.update(negative_slope=value)


def a_container():
    settings = {"factors": [1.0]}
    return lambda x: x * settings.get("factors")[0], lambda value: settings["factors"].insert(0, value)


def an_object_passed_on():
    owner = types.SimpleNamespace(factor=1.0)
    return lambda x: times_attribute(x, owner), lambda value: setattr(owner, "factor", value)


def a_bound_method():
    gate = Gate()
    return gate.apply_gate, lambda value: setattr(gate, "factor", value)


def a_submodule_attribute():
    gate = Gate()
    return lambda x: gate.apply_gate(x), lambda value: setattr(gate.act, "negative_slope", value)


def a_replaced_submodule():
    gate = Gate()
    return gate.apply_gate, lambda value: setattr(gate, "act", nn.LeakyReLU(value))


CAPTURES = [
    *(a_global, a_global_of_a_helper, a_global_behind_super, a_global_of_a_module, a_closure_cell, a_default),
    *(
        a_partial,
        a_container,
        an_object_passed_on,
        a_bound_method,
        a_submodule_attribute,
        a_replaced_submodule,
    ),
]


@pytest.fixture
def recordings(monkeypatch):
    calls = []
    record = tracer.record
    monkeypatch.setattr(tracer, "_texts", {})
    monkeypatch.setattr(tracer, "record", lambda *args: calls.append(None) or record(*args))
    return calls


def factor_of(text):
    return -Program.parse(text)(torch.tensor(-1.0)).item()


@pytest.mark.parametrize("capture", CAPTURES)
def test_records_once_for_each_captured_value(capture, recordings):
    fn, assign = capture()
    for count, factor in enumerate([2.0, 3.0], 1):
        assign(factor)
        assert factor_of(trace(fn, ONE)) == factor_of(trace(fn, ONE)) == factor
        assert len(recordings) == count


def test_equal_numbers_that_behave_differently():
    def times(factor):
        return trace(lambda n: n * factor, (torch.int32,))

    assert len({times(0), times(0.0), times(-0.0)}) == 3


def test_a_hook_added_later():
    module = nn.Identity()
    assert factor_of(trace(module, ONE)) == 1
    module.register_forward_hook(lambda module, args, result: result * 2)
    assert factor_of(trace(module, ONE)) == 2


def test_hidden_state_is_recorded_every_time():
    factors = iter([2.0, 2.0, 3.0, 3.0])  # one for each probe shape

    def fn(x):
        return x * factors.__next__()

    assert [factor_of(trace(fn, ONE)) for _ in range(2)] == [2, 3]


def test_layers_share_an_entry_that_keeps_none_alive(recordings):
    gates = [Gate(), Gate()]
    for gate in gates:
        trace(gate.apply_gate, ONE)
    weight = weakref.ref(gates[0].weight)
    del gates
    gc.collect()
    assert len(recordings) == 1
    assert weight() is None


def test_threads_share_a_bounded_cache(recordings, monkeypatch):
    monkeypatch.setattr(tracer, "CACHE_SIZE", 3)
    factors = [2.0, 3.0, 4.0, 5.0, 6.0] * 3
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda factor: trace(lambda x: x * factor, ONE), factors))
    assert [factor_of(text) for text in texts] == factors
    assert len(tracer._texts) == 3


@torch.library.custom_op("tilework_tests::evaluate", mutates_args=())
def evaluate(text: str, x: torch.Tensor) -> torch.Tensor:
    return Program.parse(text)(x).clone()


evaluate.register_fake(lambda text, x: torch.empty_like(x))


def compiled(fn, **options):
    torch.compiler.reset()
    return torch.compile(fn, **{"fullgraph": True, "backend": "aot_eager", **options})


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    "capture", [a_global, a_closure_cell, a_container, a_bound_method, a_submodule_attribute]
)
def test_compiled_code_follows_captures(capture, dynamic):
    fn, assign = capture()
    model = compiled(lambda x: evaluate(trace(fn, ONE), x), dynamic=dynamic)
    for factor in (2.0, 3.0, 4.0):
        assign(factor)
        assert model(-torch.ones(2)).tolist() == [-factor] * 2


def test_compiled_code_gets_the_eager_text_and_runs_no_probes():
    def texts(x, limit):
        def gate(gate, up):
            gate, up = torch.cat([gate, up], -1).split(x.shape[-1], -1)
            gate = gate * torch.tensor(0.5)
            gate.clamp_(max=limit)
            return F.silu(gate) * up

        return (
            x + 1,
            trace(gate, ONE * 2, width=x.shape[-1]),
            trace(F.gelu, ONE),
            trace(nn.functional.elu, ONE),
        )

    graphs = []
    backend = aot_autograd(fw_compiler=lambda g, _: graphs.append(g) or g)
    model = compiled(texts, dynamic=True, backend=backend)
    for x, limit in [(torch.ones(3, 8), 7), (torch.ones(3, 10), 5)]:
        assert model(x, limit)[1:] == texts(x, limit)[1:]
    assert {str(node.target) for node in graphs[0].graph.nodes if node.op == "call_function"} == {
        "aten.add.Tensor"
    }


@pytest.mark.parametrize(("fn", "cause"), [(lambda x: x - x.sum(), "uses sum"), (nn.PReLU(), "captures")])
def test_compiled_code_refuses_too(fn, cause):
    def model(x):
        return evaluate(trace(fn, ONE), x)

    with pytest.raises(torch._dynamo.exc.Unsupported, match=cause):
        compiled(model)(torch.ones(2))
    with pytest.raises(TraceError, match=cause):
        compiled(model, fullgraph=False)(torch.ones(2))


@pytest.mark.parametrize("derivative", [False, True])
def test_after_a_graph_break_the_text_is_the_functions_own(derivative):
    factor = 2.0

    def breaking(x):
        torch._dynamo.graph_break()
        return torch.tanh(x) * factor

    def text_of(x, fn):
        return x + 1, trace(fn, ONE, derivative=derivative)

    model = compiled(text_of, fullgraph=False)
    for fn, factor in [(torch.relu, 2.0), (breaking, 2.0), (breaking, 3.0), (torch.sigmoid, 3.0)]:  # noqa: B007
        assert model(torch.ones(2), fn)[1] == trace(fn, ONE, derivative=derivative)


def test_after_a_graph_break_a_function_that_reads_its_data_is_refused():
    compiled(lambda x: evaluate(trace(torch.relu, ONE), x))(torch.ones(2))
    with pytest.raises(TraceError):
        model = compiled(
            lambda x: evaluate(trace(lambda y: y if y.max() > 0 else -y, ONE), x), fullgraph=False
        )
        model(torch.ones(2))


@pytest.mark.parametrize("is_unpickled", [False, True])
def test_a_program_that_never_ran_compiles(is_unpickled):
    Program.parse.cache_clear()
    program = Program.parse(trace(lambda x: torch.tanh(x) * x, ONE))
    if is_unpickled:  # an older release stored these three alone
        state, program = (
            {key: vars(program)[key] for key in ("text", "steps", "results")},
            object.__new__(Program),
        )
        program.__setstate__(state)
    _, text = compiled(lambda x: (x + 1, trace(program, ONE, derivative=True)))(torch.ones(2))
    assert text == trace(program, ONE, derivative=True)
