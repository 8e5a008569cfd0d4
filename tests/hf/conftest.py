import pytest

from tilework.hf import _hook


@pytest.fixture
def calls(monkeypatch):
    """The experts of each call that reached Tilework's layer."""
    seen, run_experts = [], _hook.run_experts

    def spy(x, experts, weights, ids):
        seen.append(experts)
        return run_experts(x, experts, weights, ids)

    monkeypatch.setattr(_hook, "run_experts", spy)
    return seen
