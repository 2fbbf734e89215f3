"""How a look-up's time grows with the store: ``python -m benchmarks.lookup [--backend postgresql]``.

It fails if a look-up among a million observations takes more than twice as long as among a hundred thousand.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from benchmarks import big_store
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.exchange import Measurements, ProbeReport
from tests import servers

SIZES = (100_000, 1_000_000)
ROUNDS = 1000
MOST_GROWTH = 2.0
SERVERS = {"postgresql": servers.PostgreSQL, "mariadb": servers.MariaDB}


def look_up(cache: ProbeCache, number: int) -> None:
    found = cache.lookup(*big_store.key_of(number))
    assert len(found.observations) == big_store.OBSERVATIONS_PER_MODEL


def log_a_hit(cache: ProbeCache, number: int) -> None:
    cache.save(ProbeReport(**vars(big_store.report_of(number)) | {"learned": Measurements()}))


def median_ms(operation: Callable[[ProbeCache, int], None], caches: dict[int, ProbeCache]) -> list[float]:
    """The stores take turns, so that a change in the machine's load meets both."""
    draw, times = random.Random(0), {size: [] for size in caches}
    for _ in range(ROUNDS):
        for size, cache in caches.items():
            number, began = draw.randrange(size // big_store.OBSERVATIONS_PER_MODEL), time.perf_counter()
            operation(cache, number)
            times[size].append(time.perf_counter() - began)
    return [statistics.median(seconds) * 1000 for seconds in times.values()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["sqlite", *SERVERS], default="sqlite")
    backend = parser.parse_args().backend
    with ExitStack() as stack:
        if backend == "sqlite":
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stores = {size: folder / f"{size}.db" for size in SIZES}
        else:
            server = stack.enter_context(servers.running(SERVERS[backend]))
            stores = {size: server.new_database() for size in SIZES}
        for size, store in stores.items():
            print(f"Storing {size:,} observations in {backend}", file=sys.stderr)
            big_store.fill(store, size)
        caches = {size: ProbeCache(store) for size, store in stores.items()}
        figures = {"look-up": median_ms(look_up, caches), "logging a hit": median_ms(log_a_hit, caches)}
    for name, (small, large) in figures.items():
        times = f"{small:.2f} ms among {SIZES[0]:,}, {large:.2f} ms among {SIZES[1]:,}"
        print(f"{name}: {times}: {large / small:.2f} x")
    small, large = figures["look-up"]
    return int(large > MOST_GROWTH * small)


if __name__ == "__main__":
    sys.exit(main())
