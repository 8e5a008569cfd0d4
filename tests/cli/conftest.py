import pytest
from typer.testing import CliRunner

from tilework.bench import timing
from tilework.cli import _app


@pytest.fixture
def tilework(monkeypatch):
    """Run the command in this process. What would be a traceback fails the test."""
    monkeypatch.setattr(timing, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)
    return lambda *arguments: CliRunner().invoke(_app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def refusal(tilework):
    """Run a command that must fail with one sentence and no output, and return the sentence."""

    def run(*arguments):
        result = tilework(*arguments)
        assert (result.exit_code, result.stdout) == (1, "")
        (sentence,) = result.stderr.splitlines()
        assert sentence.endswith(".") and ". " not in sentence
        return sentence

    return run


@pytest.fixture
def wrong_layer(monkeypatch):
    """Make `tw.moe_layer` a tenth too large for its last token."""
    import tilework as tw

    moe_layer = tw.moe_layer

    def wrong(*arguments, **keywords):
        output = moe_layer(*arguments, **keywords)
        output[-1] *= 1.1
        return output

    monkeypatch.setattr(tw, "moe_layer", wrong)
