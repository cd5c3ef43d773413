"""What the gateway reads from a model's folder: everything but the weights."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from gateway.text.prompt import Template
from gateway.text.tokenizer import Tokenizer

_loading = threading.Lock()  # transformers imports lazily, which two threads can't do at once


@dataclass(frozen=True)
class Checkpoint:
    tokenizer: Tokenizer
    template: Template
    generation_config: dict[str, Any]


def read_checkpoint(folder: Path) -> Checkpoint:
    """Slow, so call it in a thread."""
    if not folder.is_dir():  # transformers would take it for a Hub id
        raise FileNotFoundError("there is no such folder")
    with _loading:
        from transformers import AutoTokenizer  # a second or more, so not before workers start

        source = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        return Checkpoint(
            Tokenizer(source), Template(source), _read_json(folder / "generation_config.json")
        )


def trained_context(folder: Path) -> int | None:
    config = _read_json(folder / "config.json")
    for section in (config.get("text_config"), config):
        length = section.get("max_position_embeddings") if isinstance(section, dict) else None
        if isinstance(length, int):
            return length
    return None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (OSError, ValueError):  # the worker reports a file that it can't do without
        return {}
