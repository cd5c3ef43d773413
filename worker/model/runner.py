"""What the engine needs from a model, whichever cache it runs on."""

from abc import ABC, abstractmethod

import mlx.core as mx

from worker.cache.geometry import Footprint
from worker.model import device
from worker.model.load import Model
from worker.model.span import Chunk, Span


class Runner(ABC):
    footprint: Footprint
    shares_pages: bool

    def __init__(self, model: Model, *, fused: bool) -> None:
        self.vocab_size = model.vocab_size
        # A CPU gains nothing from large chunks, and computes the half that the mask then hides.
        self.min_chunk, self.max_chunk = (64, 2048) if device.on_gpu() else (16, 64)
        # Unfused attention builds a float32 score for every head, query and key.
        self.score_bytes = 0 if fused else 4 * model.heads

    @abstractmethod
    def reserve(self, pages: int, window_pages: int) -> None:
        """Make sure that this many pages exist in each pool."""

    @abstractmethod
    def prefill(self, chunks: list[Chunk]) -> None:
        """Start to compute these into the cache, with no logits. Wait before a `launch`."""

    @abstractmethod
    def decode(self, spans: list[Span], tokens: mx.array) -> mx.array:
        """Build, but don't start, the spans' work. `tokens` and the logits have a row a token."""

    @abstractmethod
    def launch(self, logits: mx.array) -> None:
        """Start what `decode` built. The step before must have finished."""
