"""Run as a child process: writes out the tokenizer that transformers builds for a checkpoint.

transformers rebuilds many tokenizers from their vocabulary, with its own rules, so a checkpoint's
tokenizer.json can give other ids than mlx-lm gets. What it has built can't.
"""

import json
import sys
from pathlib import Path
from typing import Any

_BEHAVIOUR = ("apply_chat_template", "decode", "_decode", "convert_ids_to_tokens")


def auto_tokenizer(folder: Path, *, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer  # a second or more, so not before workers start

    return AutoTokenizer.from_pretrained(
        folder, local_files_only=True, trust_remote_code=trust_remote_code
    )


def export(folder: Path, target: Path) -> None:
    """Save the tokenizer to `target`, and print what its template needs."""
    from transformers import TokenizersBackend

    source = auto_tokenizer(folder)
    if any(
        getattr(type(source), name) is not getattr(TokenizersBackend, name) for name in _BEHAVIOUR
    ):
        sys.exit(f"{type(source).__name__} has behaviour that a file can't hold")
    source.backend_tokenizer.save(str(target), pretty=False)
    json.dump(
        [source.chat_template, source.special_tokens_map, source.split_special_tokens], sys.stdout
    )


if __name__ == "__main__":
    export(*map(Path, sys.argv[1:]))
