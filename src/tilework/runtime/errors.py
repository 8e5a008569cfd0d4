"""The errors that Tilework raises beyond plain ValueError and TypeError."""


class TraceError(ValueError):
    """A caller's function cannot become a device function. The message names the operation."""
