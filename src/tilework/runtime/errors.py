"""The errors that Tilework raises beyond plain ValueError and TypeError, and the names in their messages."""

import re
from collections.abc import Mapping

# A word with an underscore or an index is always a name. One such as "down" is, only where checks put names.
_NAME = re.compile(
    r"(?<![\w.])(?:\w+\[\d+\]|\w+_\w+|(?:^|(?<=with )|(?<= in )|(?<= (?:and|but) )|(?<= into ))\w+)"
)


class TraceError(ValueError):
    """A caller's function cannot become a device function. The message names the operation."""


class KnownAs:
    """Inside `with`, an error names each argument as the caller does, where an operator has another name."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if error is not None and kind in (ValueError, TypeError):
            error.args = (_NAME.sub(lambda found: self._names.get(found[0], found[0]), str(error)),)
