"""How far to back off from a size that passed its probe, and then ran out of memory in training."""

# Our steps passed at that size and would pass at one less, so only a real share helps.
_SHARE_KEPT = 0.8


def first_unsafe(failed_size: int, its_allowed_bytes: int, allowed_bytes: int) -> int:
    """The smallest size that is refused from now on. A larger budget raises it in proportion.

    >>> first_unsafe(100, 10, 10), first_unsafe(100, 10, 5), first_unsafe(100, 10, 20)
    (81, 81, 161)
    """
    return int(failed_size * _SHARE_KEPT * max(allowed_bytes / max(its_allowed_bytes, 1), 1)) + 1
