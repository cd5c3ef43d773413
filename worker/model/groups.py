"""Splitting a batch for models that read their keys themselves, padded to the longest row's."""

_GATHER_BYTES = 256 << 20  # for one of the pool's arrays, at one time


def by_length(
    lengths: dict[int, int], token_bytes: int, widest_bytes: int, weight_bytes: int
) -> list[list[int]]:
    """Rows that may share a forward pass.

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
