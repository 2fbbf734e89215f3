"""The public interface to the store."""

import numbers
import os
from collections.abc import Mapping
from typing import Any

from hpo_batch.errors import UsageError
from hpo_batch.store import export, schema
from hpo_batch.store.database import Database, NoStore
from hpo_batch.store.export import File
from hpo_batch.store.forget import forget
from hpo_batch.store.queries import lookup, results, stats
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import Moment, Provenance, microseconds
from hpo_batch.store.queries.fits import fits
from hpo_batch.store.queries.model import show
from hpo_batch.units import positive_int

_MOST_ROWS = 2**62


class Store:
    """The results of past probes. Each method mirrors a command, and returns the records of its JSON.

    A record is a dictionary whose keys also read as attributes. A store is cheap to make and pickles.
    Only :meth:`import_` creates or migrates one, and only it and :meth:`forget` write.

    Example:
        >>> import hpo_batch as hb
        >>> store = hb.Store("lab.db")
        >>> for result in store.results(gpu="A100", sort="-max_batch"):
        ...     print(result.name, result.max_batch)

    Args:
        url: A URL or a path; else ``$HPO_BATCH_STORE``; else SQLite in the user's cache folder.
    """

    def __init__(self, url: "str | os.PathLike[str] | Store | None" = None) -> None:
        self.database: Database = url.database if isinstance(url, Store) else Database(url)

    def __repr__(self) -> str:
        return f"Store({str(self.database)!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {"url": self.database.address.with_password()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.database = state.get("database") or Database(state["url"])  # 0.1.0 pickled the former

    def results(
        self,
        name: str | None = None,
        gpu: str | None = None,
        signature: str | None = None,
        *,
        study: str | None = None,
        params: Mapping[str, object] | None = None,
        host: str | None = None,
        user: str | None = None,
        version: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        search: str | None = None,
        late_oom: bool = False,
        sort: str = "-date",
        limit: int | None = None,
        offset: int = 0,
    ) -> list[AttrDict]:
        """The current answer for each model, GPU and budget, newest first.

        Args:
            name: The workload's name. Here and in the other labels, ``*`` stands for any text.
            gpu: Words of the GPU's name, such as ``"A100"`` or ``"a100-40gb"``; or ``"cpu"``.
            signature: The start of a signature.
            study: With the next six, what must hold for one of the calls that got the answer. A study's
                rows show the answers that it got itself.
            params: Values of the trial's parameters.
            since: A date, a time, or an age such as ``"7d"``. Both ends are inclusive.
            search: Words of names, studies, users, nodes, GPUs, signatures or figures, or ``NAME=VALUE``.
            late_oom: Keep only the models that have run out of memory in training on that GPU.
            sort: date, name, signature, device, max_batch, peak, budget or weights; a minus reverses.
        """
        asked = Provenance.between(since, until, study=study, host=host, user=user, version=version)
        wanted = results.Selection(
            name=name,
            gpu=gpu,
            signature=signature,
            search=search,
            late_oom=late_oom,
            asked=asked,
            params=params,
            sort=sort,
        )
        limit, offset = None if limit is None else _count(limit, "limit"), _count(offset, "offset")
        try:
            with self.database.reading() as connection:
                return results.find(connection, wanted, limit=limit, offset=offset)
        except NoStore:
            return []

    def show(self, model: str, *, gpu: str | None = None, limit: int | None = None) -> list[AttrDict]:
        """For each environment of a model: its ``results``, ``curve``, ``speeds`` and ``observations``.

        Args:
            model: A name, or the start of a signature, which brings the same model's rows on other GPUs.
        """
        with self.database.reading() as connection:
            return show(connection, model, gpu, None if limit is None else _count(limit, "limit"))

    def fits(self, model: str, batch_size: int) -> list[AttrDict]:
        """The GPUs that run a model at a batch size, smallest first.

        A record's ``basis`` is ``"measured"``, ``"hint"`` or ``"estimated"``. Only the first is safe.
        Its ``late_ooms`` are the trials of this model that ran out of memory on that GPU all the same.
        Its ``samples_per_second`` is interpolated from what ``Prober.speeds`` timed on that GPU, or ``None``.
        """
        batch_size = positive_int(batch_size, "batch_size")
        with self.database.reading() as connection:
            return fits(connection, model, batch_size)

    def stats(
        self,
        *,
        study: str | None = None,
        host: str | None = None,
        user: str | None = None,
        version: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
    ) -> AttrDict:
        """Hits, probes, seconds spent and saved, and late OOMs: in all, and under ``nodes`` for each host."""
        asked = Provenance.between(since, until, study=study, host=host, user=user, version=version)
        try:
            with self.database.reading() as connection:
                return stats.summarize(connection, asked)
        except NoStore:
            return stats.totals([], 0)

    def export(self, destination: File) -> AttrDict:
        """Write the store as JSON Lines to a path or an open text file. Returns each table's row count."""
        return export.export(self.database, destination)

    def import_(self, *sources: File) -> AttrDict:
        """Merge exports into the store, all or none. Returns how many ``rows`` were read and were ``new``."""
        return export.import_(self.database, sources)

    def forget(
        self,
        model: str | None = None,
        *,
        gpu: str | None = None,
        host: str | None = None,
        user: str | None = None,
        version: str | None = None,
        older_than: Moment | None = None,
        yes: bool = False,
    ) -> list[AttrDict]:
        """Count, for each model and GPU, the rows that meet every filter. With ``yes``, remove them.

        Studies keep all of their trials.

        Args:
            model: A name, or the start of a signature.
            older_than: An age such as ``"90d"``, or a date.
        """
        if all(value is None for value in (model, gpu, host, user, version, older_than)):
            raise UsageError("Say what to forget: a model, a GPU, a host, a user, a version or an age.")
        if not isinstance(yes, bool):
            raise UsageError(f"yes must be True or False, not {yes!r}.")
        before_us = microseconds(older_than, "older_than")
        written = Provenance(host=host, user=user, version=version, before_us=before_us)
        # Reading comes first even before a removal, so that a mistyped address creates no store.
        with self.database.reading() as connection:
            of_models = results.about_model(connection, schema.models, gpu=gpu)
            of_models += [] if model is None else [lookup.models_meant(connection, model)]
            if not yes:
                return forget(connection, of_models, written, dry_run=True)
        with self.database.writing() as connection:
            return forget(connection, of_models, written, dry_run=False)


def _count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 0:
        raise UsageError(f"{name} must be a whole number, zero or more, not {value!r}.")
    return min(int(value), _MOST_ROWS)
