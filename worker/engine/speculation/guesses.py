"""A step's guesses: from a drafter, from lookup, or from each for different replies.

A guess is kept only if it is the token that sampling then chooses, so no guess changes a reply.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from protocol.frames import MAX_GUESSES, MAX_SEQUENCES
from worker.engine.prompt import Prompt
from worker.engine.sequence import Sequence
from worker.engine.speculation.acceptance import Acceptance
from worker.engine.speculation.lookup import Lookup
from worker.engine.speculation.policy import PLAIN, Kind, Option, Policy, Size
from worker.model.vision.tile import FIRST_ID

Guesses = dict[Sequence, list[int]]
Draft = Callable[[list[Sequence], int], Guesses]  # gives each reply that many drafted guesses

# There are few depths, because each is timed, and on a GPU compiled, for each batch size.
# With the known token, 7 makes a row of 8, which shares lookup's trace and needs no padding.
_DRAFT_DEPTHS = (1, 2, 3, 4, 7)
_LOOKUP_DEPTHS = (1, 3, 7, 15)
_DRAFT_PRIOR = 0.7
_LOOKUP_PRIORS = (0.6, 0.6, 0.6, 0.8, 0.9)  # by the bit length of how far lookup offers to guess
_NO_GUESS = Option(PLAIN, 0, 0)
# Weighing the options takes the host 1% of a quick step, and looking up 16 replies as much again.
# So after this many refusals in a row, only one step in as many is weighed.
_REST = 8
_FEW_STREAMS = 4  # Up to this many are looked up even then, so that a copy is noticed at once.


class Proposal(NamedTuple):
    option: Option
    depth: int
    copied: Guesses  # all that lookup offers, for the replies that take it


_NOTHING = Proposal(_NO_GUESS, 0, {})


class Speculation:
    def __init__(
        self,
        max_rows: int = MAX_SEQUENCES,
        *,
        drafts: bool = False,
        pads: bool = False,
        depth: int | None = None,
        lookup: Callable[[int], Lookup] = Lookup,
    ) -> None:
        """With `pads`, all replies get the same number of guesses, as recurrent layers require."""
        self.guessed = self.accepted = self.depth = 0
        self.policy = Policy()
        self._max_rows = min(max_rows, MAX_SEQUENCES)  # known tokens and guesses in one step
        self._drafts, self._pads, self._fixed = drafts, pads, depth
        self._new_lookup = lookup
        self._lookups: WeakKeyDictionary[Sequence | Prompt, Lookup] = WeakKeyDictionary()
        self._drafter = Acceptance(_DRAFT_PRIOR)
        self._copying = [Acceptance(prior) for prior in _LOOKUP_PRIORS]
        self._made = _NOTHING  # the last proposal that was carried out
        self._counts: dict[Sequence, int] = {}  # of each reply's guesses in it, without padding
        self._size = Size(0, 0)  # of the step that was last proposed for
        self._steps = 0
        self._refusals = 0  # proposals in a row that came to nothing

    def propose(self, streams: list[Sequence]) -> Proposal | None:
        """What the next decode step should guess. This needs no device, and can be asked twice."""
        if not streams:
            return None
        self._size = Size.of(len(streams), sum(each.length for each in streams))
        proposal = self._weigh(streams)
        self._refusals = 0 if proposal else self._refusals + 1
        return proposal

    def guess(self, streams: list[Sequence], proposal: Proposal, draft: Draft) -> Guesses:
        self._made, depth = proposal, proposal.depth
        guesses = {each: copy[: min(depth, each.room)] for each, copy in proposal.copied.items()}
        if proposal.option.kind.passes:
            guesses |= draft([each for each in streams if each not in guesses], depth)
        self._counts = {each: len(own) for each, own in guesses.items()}
        if self._pads or proposal.option.kind.passes:
            return {each: [*guesses.get(each, []), *[0] * depth][:depth] for each in streams}
        return guesses

    def record(self, rows: int, hits: dict[Sequence, int], seconds: float, *, usual: bool) -> None:
        """A decode step has ended. `hits` has the replies that had guesses in it."""
        made, total = self._made if hits else _NOTHING, 0
        self._steps, self.depth, self._made = self._steps + 1, made.depth, _NOTHING
        for sequence, count in hits.items():
            source, guessed = self._drafter, self._counts.pop(sequence, 0)
            if copy := made.copied.get(sequence):
                source = self._copying[len(copy).bit_length()]
                self._lookups[sequence].judged(sequence.tokens, count)
            source.record(self._steps, guessed, min(count, guessed))
            self.guessed += guessed
            self.accepted += min(count, guessed)
            total += count
        # By now `_size` is the next step's. A plain step's time counts only if the two sizes match.
        usual = bool(hits) or (usual and self._size.rows == Size.of(rows, 0).rows)
        self.policy.record(self._size, made.option, seconds, total / rows, usual)

    def _weigh(self, streams: list[Sequence]) -> Proposal | None:
        rests = not self._fixed and self._refusals > _REST and self._refusals % _REST
        if rests and len(streams) > _FEW_STREAMS:
            return None
        offered = {each: copy for each in streams if (copy := self._look_up(each))}
        if rests and not offered:
            return None
        proposals = [*self._drafted(streams, offered), *self._copied(streams, offered)]
        if not proposals or self._fixed:
            return proposals[0] if proposals else None
        by_option = {proposal.option: proposal for proposal in reversed(proposals)}
        options = [_NO_GUESS, *(proposal.option for proposal in proposals)]
        return by_option.get(self.policy.choose(self._size, options))

    def _look_up(self, sequence: Sequence) -> list[int]:
        if sequence not in self._lookups:
            if (prompt := sequence.prompt) not in self._lookups:
                self._lookups[prompt] = self._new_lookup(len(prompt.tokens))
            self._lookups[sequence] = self._lookups[prompt].sibling()
        copy = self._lookups[sequence].guess(sequence.tokens) if sequence.room > 0 else []
        return copy and list(takewhile(FIRST_ID.__gt__, copy))  # No reply can copy an image.

    def _drafted(self, streams: list[Sequence], offered: Guesses) -> list[Proposal]:
        """Each reply takes lookup's guesses in place of the drafter's where those promise more."""
        if not self._drafts:
            return []
        depths = self._depths(_DRAFT_DEPTHS, self._most_for_all(streams))
        own, theirs = self._drafter.expected(self._steps, max(depths, default=0)), self._of(offered)
        proposals = []
        for depth in depths:
            hits = {s: theirs[s][min(depth, len(copy))] for s, copy in offered.items()}
            copied = {s: copy for s, copy in offered.items() if hits[s] > own[depth]}
            if len(copied) < len(streams):
                total = sum(hits[s] for s in copied) + own[depth] * (len(streams) - len(copied))
                option = Option(Kind(depth), depth, total / len(streams))
                proposals.append(Proposal(option, depth, copied))
        return proposals

    def _copied(self, streams: list[Sequence], offered: Guesses) -> list[Proposal]:
        if not offered:
            return []
        rows, longest = len(streams), max(map(len, offered.values()))
        most = self._most_for_all(streams) if self._pads else MAX_GUESSES
        proposals, expected = {}, self._of(offered)
        for depth in self._depths(_LOOKUP_DEPTHS, min(most, longest)):
            counts = {each: min(depth, len(copy), each.room) for each, copy in offered.items()}
            guesses = rows * depth if self._pads else sum(counts.values())
            if rows + guesses <= self._max_rows:
                hits = sum(expected[each][count] for each, count in counts.items())
                option = Option(Kind(0, guesses.bit_length()), guesses / rows, hits / rows)
                proposals[option.kind] = Proposal(option, depth, offered)
        return list(proposals.values())

    def _of(self, offered: Guesses) -> dict[Sequence, list[float]]:
        """The hits to expect of each reply's first so many guesses."""
        sizes = {len(copy).bit_length() for copy in offered.values()}
        hits = {size: self._copying[size].expected(self._steps, MAX_GUESSES) for size in sizes}
        return {each: hits[len(copy).bit_length()] for each, copy in offered.items()}

    def _most_for_all(self, streams: list[Sequence]) -> int:
        return min(self._max_rows // len(streams) - 1, *(each.room for each in streams))

    def _depths(self, usual: tuple[int, ...], most: int) -> list[int]:
        depths = [min(self._fixed, most)] if self._fixed else usual
        return [depth for depth in depths if 0 < depth <= most]
