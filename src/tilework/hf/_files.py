"""Find a model's files, and say which one is unreadable.

transformers treats some unreadable files as missing, lets a byte-order mark leak into the prompt, and
otherwise raises without naming the file.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from transformers.utils import cached_file

# The keywords of `from_pretrained` that say where files are.
HUB_KEYWORDS = (
    "revision",
    "subfolder",
    "token",
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
)
# Stock transformers refuses a config.json with this, unless `tilework.hf` has been imported.
MARK = {"experts_implementation": "tilework"}
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja"),
)
# What a multimodal model needs beside its tokenizer.
_PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)


def check_path(argument: str, path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{argument} is of type {type(path).__name__}; pass a str or a Path.")


@dataclass(frozen=True)
class Files:
    """Those of the folder or Hub repository `name`."""

    name: str
    hub: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def folder(self) -> Path:
        return Path(self.name, self.hub.get("subfolder") or "")

    def find(self, file: str) -> Path | None:
        if os.path.lexists(path := self.folder / file) and not path.is_file():
            raise ValueError(f"{file} is {'a folder' if path.is_dir() else 'a link that leads to no file'}")
        if Path(self.name).is_file():  # a configuration alone
            return None
        found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.hub)
        return Path(found) if found else None

    def pin(self) -> None:
        """Take every file from one commit on the Hub, which the cache can then answer for by itself."""
        if not Path(self.name).exists() and (path := self.find("config.json")) and "snapshots" in path.parts:
            self.hub["revision"] = path.as_posix().rpartition("/snapshots/")[2].partition("/")[0]

    def json(self, file: str) -> dict[str, Any] | None:
        if not (path := self.find(file)):
            return None
        check_text(path)
        return json.loads(path.read_bytes())

    def check_tokenizer(self) -> None:
        templates = self.folder.glob("additional_chat_templates/*.jinja")
        for file in (*_TOKENIZER_FILES, *(str(each.relative_to(self.folder)) for each in templates)):
            if path := self.find(file):
                check_text(path)

    def copy_processor(self, folder: Path) -> None:
        for file in _PROCESSOR_FILES:
            if path := self.find(file):
                shutil.copyfile(path, folder / file)

    def has_scales(self) -> bool:
        """By the names of its tensors. With an index, no weights need download."""
        index = self.json("model.safetensors.index.json") or {}
        keys = index.get("weight_map") or read_tensors(self.weights(None))
        return any(key.endswith((".scales", "weight_scale")) for key in keys)

    def weights(self, variant: str | None, named: str | None = None) -> list[Path]:
        """Those that transformers would read. A configuration may have `named` the file or its index."""
        infix = f".{variant}" if variant else ""
        single, index = f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"
        files = [named or single]
        if (not named or named.endswith(".json")) and (named or not self.find(single)):
            index = named or index
            if (listing := self.json(index)) is not None:
                places = listing.get("weight_map")
                if not isinstance(places, dict) or not all(isinstance(each, str) for each in places.values()):
                    raise ValueError(f"{index} has no weight_map that names files")
                files = sorted(set(places.values()))
        paths = {file: self.find(file) for file in files}
        if absent := [file for file, path in paths.items() if not path]:
            raise ValueError(f"it lacks {absent[0]}")
        return [path for path in paths.values() if path]


def read_tensors(paths: list[Path]) -> dict[str, torch.Tensor]:
    """Memory-mapped, so that nothing is read until it is used."""
    tensors: dict[str, torch.Tensor] = {}
    for path in paths:
        with _naming_faults(path):
            tensors |= load_file(path)
    return tensors


def survey_tensors(paths: list[Path]) -> tuple[list[str], dict[str, torch.Tensor]]:
    """Every key, and the tensors that are not plain floats. Mapping thousands of floats would take longer."""
    keys: list[str] = []
    others: dict[str, torch.Tensor] = {}
    for path in paths:
        with _naming_faults(path), safe_open(path, "pt") as file:
            keys += (own := file.keys())
            unusual = (key for key in own if file.get_slice(key).get_dtype() not in ("BF16", "F16", "F32"))
            others |= {key: file.get_tensor(key) for key in unusual}
    return keys, others


@contextmanager
def _naming_faults(path: Path) -> Iterator[None]:
    try:
        path.open("rb").close()  # safetensors reports any failure to open as a missing file
        yield
    except OSError as error:
        raise ValueError(f"{path.name} cannot be read ({error.strerror or error})") from error
    except SafetensorError as error:
        raise ValueError(f"{path.name} is truncated or damaged") from error


def check_text(path: Path) -> None:
    try:
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        raise ValueError(f"{path.name} cannot be read ({error.strerror})") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # UTF-16 without a byte-order mark can decode as UTF-8, with NULs in it
        raise ValueError(f"{path.name} is not UTF-8 text; save it as UTF-8 without a byte-order mark")
    if text.startswith("\ufeff"):
        raise ValueError(f"{path.name} starts with a byte-order mark; save it as UTF-8 without one")
    if not text.strip() and path.suffix != ".txt":  # a tokenizer may have no merges
        raise ValueError(f"{path.name} is empty")
    if path.suffix == ".json":
        try:
            document = json.loads(text)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise ValueError(f"{path.name} is truncated, or is not valid JSON at {place}") from error
        if not isinstance(document, dict):
            raise ValueError(f"{path.name} does not hold a JSON object")
