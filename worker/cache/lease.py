"""One sequence's share of the cache."""

from array import array
from dataclasses import dataclass, field


@dataclass(eq=False)
class Lease:
    """Both tables give a page for each stretch of the sequence, counted from its start."""

    table: "array[int]" = field(default_factory=lambda: array("i"))
    window_table: "array[int]" = field(default_factory=lambda: array("i"))
    window_start: int = 0  # entries of `window_table` before this one have been given back
    window_claim: int = 0  # the most window pages that it will need between steps
    published: int = 0  # how many leading pages others can find
    rolling: bytes | None = None  # its latest checkpoint, if the next one is to replace it
    state: object = None  # the runner's: recurrent state, or a whole stock cache
