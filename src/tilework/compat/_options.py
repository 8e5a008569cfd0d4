"""Refuse, by name, the options that Tilework does not have."""


def require(name: str, value: object, supported: object) -> None:
    if value != supported:
        raise ValueError(f"{name} is {value!r}, which Tilework does not support; pass {supported!r}.")
