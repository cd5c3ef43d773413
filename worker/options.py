"""What a worker is told on its command line."""

from dataclasses import dataclass
from pathlib import Path

from protocol.frames import Attention


@dataclass(frozen=True)
class Options:
    kv_memory: int | None = None
    state_memory: int | None = None
    max_context: int | None = None
    attention: Attention | None = None
    avoid: tuple[Attention, ...] = ()
    adapter: Path | None = None
    trust_remote_code: bool = False
