"""One-sentence errors from transformers."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils import logging


@contextmanager
def as_one_sentence(what_failed: str) -> Iterator[None]:
    """transformers and the libraries under it raise many types, with paragraphs of advice, and log more."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".: ")
        raise ValueError(f"{what_failed}: {cause or type(error).__name__}.") from error
    finally:
        logging.set_verbosity(verbosity)
