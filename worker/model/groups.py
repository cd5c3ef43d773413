"""Which rows may share a forward pass, where memory or padding sets a limit."""

from collections.abc import Iterator

from worker.model.span import Chunk

_PACKED_BYTES = 128 << 20  # of keys copied, and of scores, in one layer
_PACKED_CHUNKS = 16  # however short, each has an attention of its own, which CUDA pads
_GATHER_BYTES = 256 << 20  # for one of the pool's arrays, at one time


def by_length(
    lengths: dict[int, int], token_bytes: int, widest_bytes: int, weight_bytes: int
) -> list[list[int]]:
    """For models that read their keys themselves, padded to the longest row's.

    A further pass reads the weights again, so a group ends when its padding costs more than that,
    or when its gather grows too large. A row that is left alone needs no gather at all.
    """
    groups: list[list[int]] = []
    longest = padding = 0
    for row in sorted(lengths, key=lambda row: -lengths[row]):
        padding += (longest - lengths[row]) * token_bytes
        if (
            groups
            and padding <= weight_bytes
            and (len(groups[-1]) + 1) * longest * widest_bytes <= _GATHER_BYTES
        ):
            groups[-1].append(row)
        else:
            groups.append([row])
            longest, padding = lengths[row], 0
    return [sorted(group) for group in groups]


def packed(
    chunks: list[Chunk], most_tokens: int, widest_bytes: int, score_bytes: int
) -> Iterator[list[Chunk]]:
    """In order, since a chunk may follow another of its sequence. One too large goes alone."""
    group: list[Chunk] = []
    tokens = size = 0
    for chunk in chunks:
        span = chunk[0]
        own = span.end * (widest_bytes + span.count * score_bytes)
        full = len(group) == _PACKED_CHUNKS or tokens + span.count > most_tokens
        if group and (full or size + own > _PACKED_BYTES):
            yield group
            group, tokens, size = [], 0, 0
        group.append(chunk)
        tokens, size = tokens + span.count, size + own
    if group:
        yield group
