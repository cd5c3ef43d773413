"""How far to guess: the kind of step that gives the most tokens a second, by measurement.

Checking 15 guesses is nearly free on a large GPU, and takes several steps on a Mac. So nothing is
assumed. Each kind of step is timed at each batch size and context, with its drafter and rollback.
"""

import sys
from bisect import bisect_left
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from worker.cache.geometry import BATCH_SIZES
from worker.engine.speculation.balance import Balance

# A kind's time is a mean, as a recurrent model's steps take longer wherever they end a page.
_LEAST_SAMPLES, _MOST_SAMPLES = 3, 16  # timings of a kind. Its first may compile, so is left out.
_STALL = 2.5  # A step counts for at most this many times its kind's usual time.
# A trial whose time is this far off has its kind timed afresh. Plain steps vary less than others.
_SURPRISE, _PLAIN_SURPRISE = 0.3, 0.15
_SHORT_CONTEXT = 4096  # tokens of all the replies. Beyond it, each doubling is timed anew.
_MARGIN = 1.03  # Guessing must be expected to beat plain steps by this factor.
# A kind that isn't the best is tried again as often as wastes this share of the time.
_TRIAL_SHARE, _LEAST_INTERVAL = 0.0025, 32
_CLEAR_GAIN = 1.5  # A gain this large is still taken if only slow steps overdrew the balance.
_RESERVE = 1.0  # Trials must leave this much of the balance, for a run of bad luck.
_PLAIN_TRIAL_STEPS = 3  # Plain steps overlap, so it takes that many to time one.


class Kind(NamedTuple):
    """Steps of one kind and batch size take about the same time."""

    passes: int = 0  # of the drafter
    size: int = 0  # without a drafter, the bit length of the number of guesses


PLAIN = Kind()


class Option(NamedTuple):
    kind: Kind
    guesses: float  # to verify, for each reply on average
    hits: float  # to expect of those


class Size(NamedTuple):
    """Steps are compared only with others of about their size."""

    rows: int
    context: int

    @classmethod
    def of(cls, rows: int, tokens: int) -> "Size":
        return cls(bisect_left(BATCH_SIZES, rows), (tokens // _SHORT_CONTEXT).bit_length())


@dataclass
class _Timing:
    samples: deque[float] = field(default_factory=lambda: deque(maxlen=_MOST_SAMPLES))
    seconds: float = 0.0  # their mean, once there are enough
    anchor: float = 0.0  # `seconds` as of the last time that the device's pace changed
    guesses: float = 0.0
    tried_at: int | None = None


class _Timings(defaultdict[Kind, _Timing]):
    """The timings of each kind of step, at one size."""

    def __init__(self) -> None:
        super().__init__(_Timing)
        self.steps = 0

    def record(self, option: Option, seconds: float) -> None:
        own = self[option.kind]
        last, own.tried_at, own.guesses = own.tried_at, self.steps, option.guesses
        if last is None:
            return
        surprise = _PLAIN_SURPRISE if option.kind == PLAIN else _SURPRISE
        if self.steps - last >= _LEAST_INTERVAL and abs(own.seconds / seconds - 1) > surprise:
            own.samples.clear()
        own.samples.append(seconds)
        most = _STALL * median(own.samples)
        mean = sum(min(sample, most) for sample in own.samples) / len(own.samples)
        own.seconds = mean if len(own.samples) >= _LEAST_SAMPLES else 0.0
        if own.seconds and abs(own.anchor / own.seconds - 1) > _SURPRISE:
            # The device has changed its pace, as when another model starts or stops using it.
            if own.anchor and len(own.samples) == _MOST_SAMPLES:
                for other in self.values():
                    if other is not own and other.seconds:
                        other.tried_at = -sys.maxsize
            own.anchor = own.seconds

    def cost(self, option: Option) -> float:
        """Its time, in plain steps. An untimed kind is taken to cost in proportion to its rows."""
        seconds = self[option.kind].seconds or min(
            each.seconds * (1 + option.guesses) / (1 + each.guesses)
            for each in self.values()
            if each.seconds and each.guesses <= option.guesses
        )
        return seconds / self[PLAIN].seconds


class Policy:
    def __init__(self) -> None:
        self.seconds = 0.0  # that decode steps have taken
        self.plain_seconds = 0.0  # that their tokens would have taken without guesses
        self._by_size: defaultdict[Size, _Timings] = defaultdict(_Timings)
        self._balance = Balance()
        self._last = PLAIN  # the kind of the last step

    def choose(self, size: Size, options: list[Option]) -> Option:
        """The first option is the plain step. This changes nothing, so it can be asked twice."""
        timings, plain = self._by_size[size], options[0]
        saved = self._balance.saved
        if (saved <= 0 and not self._balance.guesses_held) or not timings[PLAIN].seconds:
            return plain

        def rate(option: Option) -> float:
            return (1 + option.hits) / timings.cost(option)

        timed = [option for option in options if timings[option.kind].seconds]
        best = max(timed, key=lambda option: _MARGIN if option is plain else rate(option))
        if saved <= 0:
            return best if rate(best) > _CLEAR_GAIN else plain
        for option in options:
            own, cost = timings[option.kind], timings.cost(option)
            risk = max(0, cost - 1 - option.hits)
            if option is best or (option is not plain and saved - risk < _RESERVE):
                continue
            waste = (cost - (1 + option.hits) / rate(best)) / timings.cost(best)
            waste *= _PLAIN_TRIAL_STEPS if option is plain else 1
            interval = max(_LEAST_INTERVAL, waste / _TRIAL_SHARE)
            if not own.seconds or timings.steps - (own.tried_at or 0) >= interval:
                return option
        return best

    def record(self, size: Size, option: Option, seconds: float, hits: float, usual: bool) -> None:
        """`hits` is for each reply on average. A step is not `usual` if it waited for the host."""
        timings = self._by_size[size]
        timings.steps += 1
        own, resumes = timings[option.kind], self._last != PLAIN
        self._last = option.kind
        # The expected cost is read first, as recording this step's time will change it.
        expected = timings.cost(option) if own.seconds and timings[PLAIN].seconds else None
        if usual:
            timings.record(option, seconds)
        if not (plain := timings[PLAIN].seconds):
            return
        if option.kind == PLAIN:
            # After guesses it has no step to overlap, which is a cost of those guesses.
            cost = min(max(1, seconds / plain), _STALL) if resumes else 1
        elif own.seconds:  # Its own time is charged, since an estimate that is low gets chosen.
            cost = min(seconds, _STALL * own.seconds) / plain
        else:  # A kind's first step may compile, which happens once and is not held against it.
            cost = min(timings.cost(option), seconds / plain) if own.samples else 1 + hits
        if own.seconds:
            self.seconds += seconds
            self.plain_seconds += seconds * (1 + hits) / cost
        self._balance.record(1 + hits, cost, expected or cost)
