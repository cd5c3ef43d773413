"""What the engine needs from a model, whichever cache it runs on."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable

import mlx.core as mx

from protocol.sizes import SAMPLING_BYTES
from worker.cache.geometry import Footprint
from worker.model import device
from worker.model.batch import Batch, Kept, Limits, Row
from worker.model.hooks import images, rotary
from worker.model.hooks.patch import Patches
from worker.model.load import Model
from worker.model.vision.tile import Tile

_MAX_TOKENS = 4096  # in a pass. A larger one would speed up even an expert model by under 2%.
# A pass holds several arrays of a layer's widest output at once: a product, its halves and their
# activation, or an expert layer's gathered inputs and its outputs in two orders.
_LIVE_ARRAYS = 8
_SCORE_BYTES = 8  # for each head, query and key: a score, and then its softmax


class Runner(ABC):
    footprint: Footprint
    features: Callable[[Tile], mx.array]  # gives a tile's features, where the model takes images

    def __init__(self, model: Model, *, packs: bool, scores_whole: bool) -> None:
        """`scores_whole` says that a chunk's attention scores are all in memory at once."""
        self.vocab_size = model.vocab_size
        self._module = model.module
        # The other half of the scratch memory is for work that is queued on the device.
        room, min_chunk = model.scratch // 2, 64 if device.on_gpu() else 16
        tokens = room // (_LIVE_ARRAYS * model.structure.token_bytes)
        self._max_scores = room // (_SCORE_BYTES * model.heads)
        self.limits = Limits(
            min_chunk,
            max_tokens=max(min_chunk, min(_MAX_TOKENS, tokens)),
            max_scores=self._max_scores if scores_whole else sys.maxsize,
            max_logits=max(1, room // (SAMPLING_BYTES * model.vocab_size)),
            packs=packs,
        )

    @abstractmethod
    def forward(self, batch: Batch, sampled: mx.array | None = None) -> mx.array | None:
        """Build, but don't start, the batch's work. `sampled` has the last batch's tokens.

        Gives a row for each token that needs logits, or None if no token does.
        """

    def launch_early(self) -> None:  # noqa: B027 (a runner may leave it all to `launch`)
        """Start as much of what `forward` built as is safe while the step before still runs."""

    @abstractmethod
    def launch(self) -> None:
        """Start the rest of what `forward` built. The step before must have given its tokens."""

    def flush(self) -> None:  # noqa: B027 (a runner may defer nothing)
        """Build any writes to pages that were put off, as the disk tier is about to use them."""

    def rewind(self, kept: list[Kept]) -> None:
        """Forget the last batch's wrong guesses."""
        raise NotImplementedError

    def draft(self, batch: Batch, ahead: int) -> mx.array:
        """Start the drafter's logits for the token after each row's one. No step may be running.

        With `ahead` at 0 that one is the reply's newest token, and then each guess in turn.
        """
        raise NotImplementedError

    def _place(self, patches: Patches, row: Row) -> None:
        """Let a pass over one row see its images, or the positions that they have shifted."""
        if row.tiles:
            chunk = range(row.start, row.end)
            images.embed(patches, self._module, chunk, row.tiles, self.features, self._max_scores)
        else:
            rotary.shift(patches, self._module, row.shift)


def input_tokens(rows: list[Row], sampled: mx.array | None) -> mx.array:
    """All the rows' tokens, with those that are still on the device put in their places."""
    tokens = [token for row in rows for token in row.tokens]
    if sampled is None or min(tokens) >= 0:
        return mx.array(tokens, mx.int32)
    if tokens == list(range(-1, -1 - sampled.size, -1)):  # the same replies, in the same order
        return sampled
    places = [at if token >= 0 else len(tokens) + ~token for at, token in enumerate(tokens)]
    return mx.concatenate([mx.array(tokens, mx.int32), sampled])[mx.array(places)]
