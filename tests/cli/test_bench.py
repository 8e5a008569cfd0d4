import json
import os
import pkgutil
import re
import statistics

import pytest

from hf.models import tiny_model
from tilework.bench.layer import contenders
from tilework.bench.layer.cases import Shape, parse_shape
from tilework.formats import SCHEMES
from tilework.moe.backward import rules

TINY = ("bench", "--models", "4x2x64x32")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.json"


def add_peer(monkeypatch, name, build=contenders.build_plain_pytorch, module="torch"):
    monkeypatch.setitem(contenders.PEERS, name, contenders.Peer(build, module, needs_gpu=False))


@pytest.mark.no_interpreter
def test_table_and_json_agree(tilework, device, path):
    result = tilework(
        *TINY, "--tokens", "1, 5", "--peers", "transformers", "--device", device, "--json", path
    )
    assert result.exit_code == 0, result.output
    document = json.loads(path.read_text())
    assert [cell["case"] for cell in document["cells"]] == [
        {"model": "4x2x64x32", "tokens": n} for n in (1, 5)
    ]
    assert "torch" in document["versions"]

    ratios = []
    for cell in document["cells"]:
        ours, peer = (cell["measurements"][name] for name in ("tilework", "transformers"))
        assert ours["failure"] is None and peer["failure"] is None
        assert 0 < ours["error"] < 0.02
        assert (ours["extra_bytes"] is not None) == (device.type == "cuda")
        ratios.append(peer["microseconds"] / ours["microseconds"])
        assert re.search(rf"4x2x64x32 +{cell['case']['tokens']} .* {ratios[-1]:.2f}x", result.stdout)
    assert f"{statistics.geometric_mean(ratios):.2f}x transformers (geometric mean of 2" in result.stdout


def test_absent_peers_are_named(tilework, monkeypatch, tmp_path, path):
    (tmp_path / "broken_peer.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    add_peer(monkeypatch, "missing", module="missing_peer.moe")
    add_peer(monkeypatch, "broken", module="broken_peer")
    reasons = {
        "vllm": "it needs a GPU",
        "vllm-tuned": "it needs a GPU",
        "sonicmoe": "it needs a GPU",
        "triton-kernels": "it needs a GPU",
        "missing": "missing_peer is not installed",
        "broken": "importing broken_peer raised OSError: undefined symbol",
    }

    result = tilework(*TINY, "--tokens", 1, "--device", "cpu", "--json", path)
    assert result.exit_code == 0
    assert json.loads(path.read_text())["absent_peers"] == reasons
    for peer, reason in reasons.items():
        assert f"{peer} was not timed: {reason}\n" in result.stdout


def test_a_failing_peer_is_reported_and_does_not_fail_the_run(tilework, monkeypatch):
    def build(shape, weights):
        raise RuntimeError("no [/kernel]")

    add_peer(monkeypatch, "[/peer]", build)
    result = tilework(*TINY, "--tokens", 1, "--peers", "[/peer]", "--device", "cpu")
    assert result.exit_code == 0
    assert "[/peer] us" in result.stdout
    assert "[/peer] failed at model 4x2x64x32, tokens 1: RuntimeError: no [/kernel]" in result.stdout


@pytest.mark.no_interpreter
def test_our_wrong_result_fails_and_has_no_time(tilework, device, wrong_layer, path):
    result = tilework(*TINY, "--tokens", 300, "--peers", "none", "--device", device, "--json", path)
    assert result.exit_code == 1
    assert "wrong result" in result.stdout
    (cell,) = json.loads(path.read_text())["cells"]
    assert list(cell["measurements"]) == ["tilework"]
    assert cell["measurements"]["tilework"]["microseconds"] is None


def test_cells_before_a_shape_that_does_not_fit_are_kept(tilework, path):
    models = "4x2x64x32,512x2x999999x999999"
    result = tilework("bench", "--models", models, "--tokens", 1, "--peers", "none", "--json", path)
    assert result.exit_code == 1
    assert result.stderr.startswith("Timing 512x2x999999x999999 at 1 tokens needs")
    assert "4x2x64x32" in result.stdout
    assert len(json.loads(path.read_text())["cells"]) == 1


def test_only_a_run_that_succeeds_replaces_earlier_results(tilework, path, request):
    def run(models):
        return tilework("bench", "--models", models, "--tokens", 1, "--peers", "none", "--json", path)

    path.write_text("earlier")
    path.chmod(0o640)
    assert run("512x2x999999x999999").exit_code == 1
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "earlier"

    for number in (1, 2):
        partial = path.with_name(f"results.partial-{number}.json")
        assert f"are in {partial}." in run("4x2x64x32,512x2x999999x999999").stderr
        assert len(json.loads(partial.read_text())["cells"]) == 1 and path.read_text() == "earlier"

    assert run("4x2x64x32,4x1x64x32").exit_code == 0
    assert len(json.loads(good := path.read_text())["cells"]) == 2
    assert len(list(path.parent.iterdir())) == 3 and path.stat().st_mode & 0o777 == 0o640

    request.getfixturevalue("wrong_layer")
    assert run("4x2x64x32").exit_code == 1 and path.read_text() == good


def test_results_go_through_a_link_or_an_open_descriptor(tilework, path):
    command = (*TINY, "--tokens", "1,2", "--peers", "none", "--device", "cpu", "--json")
    (link := path.with_name("link")).symlink_to(path)
    tilework(*command, link)
    assert link.is_symlink() and len(json.loads(path.read_text())["cells"]) == 2
    with path.open("w+") as file:
        tilework(*command, f"/dev/fd/{file.fileno()}")
        assert len(json.load(file)["cells"]) == 2


@pytest.mark.parametrize(
    ("name", "variant"),
    [("bfloat16", "bf16"), ("float8_e4m3fn", "fp8"), ("float32", "fp32"), ("half", "fp16")],
)
def test_a_dtype_goes_by_any_of_its_names(tilework, path, name, variant):
    assert tilework(*TINY, "--tokens", 2, "--peers", "none", "--dtype", name, "--json", path).exit_code == 0
    document = json.loads(path.read_text())
    assert document["variant"] == variant
    assert (document["cells"][0]["measurements"]["tilework"]["error"] < 1e-4) == (variant == "fp32")


def test_progress_is_drawn_on_a_terminal_only(tilework, monkeypatch):
    command = (*TINY, "--tokens", "1,2", "--peers", "none", "--device", "cpu")
    assert tilework(*command).stderr == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "1/2" in tilework(*command).stderr


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--models", "[/bold]", "No model is named [/bold]: try mixtral"),
        ("--models", "4x2x64", "No model is named 4x2x64"),
        ("--models", "4x0x64x32", "No model is named 4x0x64x32"),
        ("--models", "4x5x64x32", "sends each token to 5 experts, but has only 4"),
        ("--models", "9000x2x16x8", "has 9000 experts, and Tilework takes 4096"),
        ("--tokens", "0", "positive whole numbers, not 0"),
        ("--tokens", "16,-1", "positive whole numbers, not -1"),
        ("--tokens", "1.5", "positive whole numbers, not 1.5"),
        ("--skew", "nan", "--skew takes a number from 0 to 10"),
        ("--peers", "sglang", "No peer is named sglang: try vllm"),
        ("--device", "tpu", "no device tpu"),
    ],
)
def test_bad_flags_are_refused(refusal, flag, value, message):
    assert message in refusal("bench", flag, value)


def test_an_unwritable_path_is_refused_before_any_timing(refusal, tmp_path):
    path = tmp_path / "absent" / "results.json"
    assert refusal(*TINY, "--peers", "none", "--json", path).startswith(f"Cannot write {path}")


@pytest.mark.parametrize("subject", ["gemm", "topk", "sorting", "reduce"])
def test_single_operators(tilework, monkeypatch, path, subject):
    monkeypatch.setattr("tilework.bench.routing.CASES", [(8, 2, 1), (20, 3, 50), (64, 8, 300)])
    result = tilework("bench", subject, "--device", "cpu", "--json", path)
    assert result.exit_code == 0, result.output
    ours = [cell["measurements"]["tilework"] for cell in json.loads(path.read_text())["cells"]]
    assert len(ours) >= 3 and all(each["microseconds"] > 0 and each["error"] < 0.01 for each in ours)


@pytest.mark.parametrize(
    ("subject", "operator"),
    [
        ("gemm", "gemm"),
        ("smoothquant", "smoothquant"),
        ("reduce", "multi_reduce"),
        ("topk", "topk_softmax"),
        ("sorting", "compat.vllm.moe_align_block_size"),
    ],
)
def test_a_wrong_operator_fails_its_benchmark(tilework, monkeypatch, subject, operator):
    right = pkgutil.resolve_name(f"tilework.{operator}")
    monkeypatch.setattr("tilework.bench.routing.CASES", [(20, 3, 50)])
    monkeypatch.setattr(
        f"tilework.{operator}", lambda first, *rest, **more: right(first.flip(0, -1), *rest, **more)
    )
    result = tilework("bench", subject, "--device", "cpu")
    assert result.exit_code == 1 and "wrong result" in result.stdout


@pytest.mark.no_interpreter
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_layer_in_every_scheme(tilework, path, scheme, device):
    result = tilework(*TINY, "--dtype", scheme, "--json", path, "--device", device, "--peers", "transformers")
    assert result.exit_code == 0 and "transformers was not timed: it is timed only in bf16" in result.stdout
    assert all(
        cell["measurements"]["tilework"]["error"] > 0 for cell in json.loads(path.read_text())["cells"]
    )


def test_smoothquant(tilework):
    result = tilework("bench", "smoothquant", "--device", "cpu")
    assert result.exit_code == 0 and "x eager" in result.stdout


def test_options_before_a_subcommand_are_not_ignored(refusal):
    assert "put its own after it" in refusal("bench", "--device", "cpu", "topk")
    assert "put its own after it" in refusal("bench", "--skew", 0, "topk")


def test_a_models_folder_or_config_gives_the_shape(tilework, refusal, tmp_path):
    tiny_model("qwen3_moe").config.save_pretrained(tmp_path)
    for name in (tmp_path, tmp_path / "config.json"):
        assert parse_shape(str(name)) == Shape(str(name), 4, 2, 32, 24)
    assert (
        tilework("bench", "--models", tmp_path, "--tokens", 2, "--peers", "none", "--device", "cpu").exit_code
        == 0
    )
    tiny_model("llama").config.save_pretrained(tmp_path)
    assert "is not a Mixture-of-Experts model" in refusal("bench", "--models", tmp_path)
    assert refusal("bench", "--models", "nobody/nothing").startswith("Cannot find nobody/nothing")


def test_skew_eager_calls_and_batch_invariance(tilework):
    result = tilework(*TINY, "--tokens", 9, "--skew", 1.2, "--eager", "--peers", "batch-invariant")
    assert result.exit_code == 0 and "skewed by 1.2" in result.stdout and "by the wall clock" in result.stdout
    assert "x batch-invariant (geometric mean of 1 out of 1" in result.stdout


def test_training_checks_its_gradients(tilework, monkeypatch):
    command = ("bench", "training", *TINY[1:], "--tokens", 40)
    assert "x transformers (geometric mean of 1 out of 1" in tilework(*command).stdout
    assert tilework("bench", "training", "--models", "4x1x16x8").exit_code == 0
    backward = rules.BACKWARD
    monkeypatch.setattr(rules, "BACKWARD", lambda *arguments: [1.1 * each for each in backward(*arguments)])
    assert "tilework failed at model 4x2x64x32" in tilework(*command).stdout


def test_the_chart_has_every_contender(tilework, refusal, path, monkeypatch):
    pytest.importorskip("matplotlib")
    from tilework.bench.layer.chart import read_panels

    tilework(*TINY, "--tokens", "1,5", "--peers", "transformers", "--device", "cpu", "--json", path)
    document = json.loads(path.read_text())
    for cell in document["cells"]:
        cell["floor_microseconds"] = cell["measurements"]["tilework"]["microseconds"] / 2
    path.write_text(json.dumps(document))
    assert read_panels([path])["bf16", "4x2x64x32"]["tilework"] == {1: 2, 5: 2}
    tilework(
        *TINY, "--tokens", 1, "--peers", "none", "--skew", 1, "--json", skewed := path.with_name("skewed")
    )
    assert [variant for variant, _ in read_panels([path, skewed])] == ["bf16", "bf16, skew 1"]
    out = path.with_suffix(".svg")
    assert tilework("bench", "chart", path, "--out", out).exit_code == 0
    assert all(
        f">{word}<" in out.read_text() for word in ("tilework", "transformers", "floor", "4x2x64x32, bf16")
    )
    assert "is not what `tilework bench --json` writes" in refusal("bench", "chart", out)
    assert "--out takes" in refusal("bench", "chart", path, "--out", path)

    def fill_the_disk(figure, file, **options):
        file.write_text("half")
        raise OSError(28, os.strerror(28))

    before = {each: each.read_bytes() for each in path.parent.iterdir()}
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fill_the_disk)
    assert refusal("bench", "chart", path, "--out", out).startswith(f"Cannot write {out}: No space")
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == before
