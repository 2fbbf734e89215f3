"""A memory curve as the store and its exports hold it."""

import json
from itertools import pairwise

from hpo_batch.memory.curve import Curve
from hpo_batch.records import Breakdown

_FORMAT = 1
# Reading a curve replays it at each anchor. This is hundreds of anchors for the largest models.
_MOST_EVENTS_REPLAYED = 10**8


def to_json(curve: Curve) -> str:
    document = {
        "format": _FORMAT,
        "caching": curve.caching,
        "resident": dict(curve.resident),
        "polynomials": curve.polynomials,
        "events": curve.events,
        "anchors": curve.anchors,
    }
    if curve.uneven:
        document |= {"traced_sizes": curve.traced_sizes, "uneven": curve.uneven}
    if curve.step_ends:
        document |= {"step_ends": curve.step_ends}
    if curve.optional:
        document |= {"optional": sorted(curve.optional)}
    return json.dumps(document, separators=(",", ":"))


def from_json(text: str) -> Curve:
    """Read a stored curve. Raises ``ValueError`` if it is damaged or of another format."""
    try:
        document = json.loads(text)
        if document["format"] != _FORMAT:
            raise ValueError(f"its format is {document['format']!r}, and we read {_FORMAT}")
        curve = Curve(
            caching=bool(document["caching"]),
            resident=Breakdown(**{part: int(size) for part, size in document["resident"].items()}),
            polynomials=tuple(tuple(map(float, polynomial)) for polynomial in document["polynomials"]),
            events=tuple(int(event) for event in document["events"]),
            anchors=tuple((int(size), int(peak)) for size, peak in document["anchors"]),
            traced_sizes=tuple(map(int, document.get("traced_sizes", ()))),
            uneven=tuple((int(at), tuple(map(int, sizes))) for at, sizes in document.get("uneven", ())),
            optional=frozenset(map(int, document.get("optional", ()))),
            step_ends=tuple(map(int, document.get("step_ends", ()))),
        )
        freed = [event for event in curve.events if event < 0]
        if len(freed) != len(set(freed)):
            raise ValueError("an allocation is freed twice")
        for sizes in (curve.traced_sizes, [size for size, _ in curve.anchors]):
            if any(first >= second for first, second in pairwise((0, *sizes))):
                raise ValueError("its batch sizes do not rise")
        if any(len(column) != len(curve.traced_sizes) for _, column in curve.uneven):
            raise ValueError("an allocation lacks its bytes at some traced size")
        if len(curve.anchors) * len(curve.events) > _MOST_EVENTS_REPLAYED:
            raise ValueError("it has too many anchors for its length")
        curve.live_bytes(2)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"not a memory curve: {error}") from error
    return curve
