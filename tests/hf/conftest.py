import pytest

from tilework.hf import _hook


@pytest.fixture
def calls(monkeypatch, request):
    """The experts of each call that reached Tilework's layer."""
    seen, run_experts = [], _hook.run_experts

    def spy(x, experts, weights, ids):
        seen.append(experts)
        return run_experts(x, experts, weights, ids)

    monkeypatch.setattr(_hook, "run_experts", spy)
    if "shortcut" not in request.node.name:  # which would go past the spy
        monkeypatch.setattr(_hook, "_settings_if_stock", lambda module: None)
    return seen
