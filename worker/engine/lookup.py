"""Prompt lookup: guess that a reply goes on as an earlier stretch of the same tokens did."""

import itertools

_GRAMS = (8, 3)  # the longer first: short ones recur everywhere in code
_MAX_PAUSE = 32

# How many tokens must agree, and how many that earns. With the known token: rows of 16, 8 and 4.
_EARNED = ((16, 15), (8, 7), (3, 3))


class Lookup:
    def __init__(self) -> None:
        self._follows: dict[int, int] = {}  # the hash of some tokens: where they last ended
        self._indexed = 0
        self._lag = 0  # how far back the stretch being copied lies
        self._misses = 0
        self._paused_until = 0

    def guess(self, tokens: list[int]) -> list[int]:
        if len(tokens) < self._paused_until:
            return []
        self._index(tokens)
        end = len(tokens)
        sources = [self._follows.get(hash(tuple(tokens[-size:])), 0) for size in _GRAMS]
        best, source = 0, 0
        for candidate in (end - self._lag, *sources):
            if 0 < candidate < end and (agreed := _agreement(tokens, candidate)) > best:
                best, source = agreed, candidate
        for needed, count in _EARNED:
            if best >= needed:
                self._lag = end - source
                return tokens[source : source + count]
        return []

    def judged(self, tokens: list[int], accepted: int) -> None:
        self._misses = 0 if accepted else self._misses + 1
        if self._misses > 1:
            self._paused_until = len(tokens) + min(_MAX_PAUSE, 1 << self._misses)

    def _index(self, tokens: list[int]) -> None:
        """Every run of tokens that something follows."""
        for size in _GRAMS:
            first = max(0, self._indexed - size)
            runs = zip(*(tokens[first + at : -1] for at in range(size)), strict=False)
            self._follows.update(zip(map(hash, runs), itertools.count(first + size)))
        self._indexed = len(tokens)


def _agreement(tokens: list[int], source: int) -> int:
    most = min(source, _EARNED[0][0])
    return next((n for n in range(most) if tokens[source - 1 - n] != tokens[-1 - n]), most)
