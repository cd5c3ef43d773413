"""Loading a tokenizer and its template, and keeping as little memory as that allows."""

import ctypes
import hashlib
import json
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from weakref import WeakValueDictionary

from gateway.text.export import auto_tokenizer
from gateway.text.prompt import Template
from gateway.text.tokenizer import Tokenizer

LARGE_BYTES = 3 * 1024**2  # for a smaller tokenizer.json, a child process costs more than it saves
_EXPORT_SECONDS = 120

_loading = threading.Lock()  # transformers imports lazily, which two threads can't do at once
_in_use: WeakValueDictionary[tuple[object, ...], Tokenizer] = WeakValueDictionary()


def load_text(folder: Path, *, trust_remote_code: bool) -> tuple[Tokenizer, Template]:
    file = folder / "tokenizer.json"
    large = file.is_file() and file.stat().st_size > LARGE_BYTES
    if large and not trust_remote_code and (loaded := _through_child(folder)):
        return loaded
    with _loading:
        source = auto_tokenizer(folder, trust_remote_code=trust_remote_code)
        _return_freed_memory()
        return Tokenizer(source), Template(source)


def _through_child(folder: Path) -> tuple[Tokenizer, Template] | None:
    """transformers keeps a second copy of the vocabulary that it reads, so let a child read it."""
    with tempfile.TemporaryDirectory(prefix="rootstock-") as scratch:
        file = Path(scratch) / "tokenizer.json"
        command = [sys.executable, "-P", "-m", "gateway.text.export", str(folder), str(file)]
        try:
            printed = subprocess.check_output(
                command,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_EXPORT_SECONDS,
            )
            template, specials, split = json.loads(printed)
        except (OSError, ValueError, subprocess.SubprocessError):
            return None  # loading it here will work, or say why not
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").digest()
        with _loading:
            import tokenizers
            from transformers import TokenizersBackend

            bos = specials.get("bos_token")
            if (tokenizer := _in_use.get((digest, bos, split))) is None:
                tokenizer = _in_use[digest, bos, split] = Tokenizer(
                    TokenizersBackend(
                        tokenizer_file=str(file), bos_token=bos, split_special_tokens=split
                    )
                )
                _return_freed_memory()
            # A template needs no vocabulary, so models with different ones can share the rest.
            wordless = TokenizersBackend(
                tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
                chat_template=template,
                **specials,
            )
            return tokenizer, Template(wordless)


def _return_freed_memory() -> None:
    """Parsing frees more than it keeps, in pieces that malloc would otherwise hold on to."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # glibc
        libc.malloc_trim(ctypes.c_size_t(0))
    elif hasattr(libc, "malloc_zone_pressure_relief"):  # macOS: every zone, as much as it can
        libc.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))
