"""The query parameters that the pages and the JSON routes share."""

from typing import Annotated

from fastapi import Depends, Query, Request

from hpo_batch.store.queries import filters
from hpo_batch.store.queries.results import Selection
from hpo_batch.web.reader import StoreReader

# More than any store has, and less than any database's largest number.
MOST_ROWS = 2**53


# Not on the pool of threads, so that it runs as the request arrives.
async def _reader(request: Request) -> StoreReader:
    reader = StoreReader(request.app.state.history)
    request.state.notices = reader.notices
    return reader


async def _provenance(
    study: str = "", host: str = "", user: str = "", version: str = "", since: str = "", until: str = ""
) -> filters.Provenance:
    labels = {"study": study, "host": host, "user": user, "version": version}
    return filters.Provenance.between(since or None, until or None, **{k: v for k, v in labels.items() if v})


Asked = Annotated[filters.Provenance, Depends(_provenance)]


async def _selection(
    asked: Asked,
    q: str = "",
    name: str = "",
    gpu: str = "",
    signature: str = "",
    param: Annotated[list[str] | None, Query()] = None,
    late_oom: bool = False,
    sort: str = "-date",
) -> Selection:
    return Selection(
        search=q,
        name=name or None,
        gpu=gpu or None,
        signature=signature or None,
        params=filters.split_params(param),
        late_oom=late_oom,
        asked=asked,
        sort=sort,
    )


OpenStore = Annotated[StoreReader, Depends(_reader)]
Wanted = Annotated[Selection, Depends(_selection)]
