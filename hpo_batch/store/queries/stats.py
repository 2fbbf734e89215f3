"""What the cache has cost and saved, and where its answers failed."""

from collections.abc import Sequence
from operator import itemgetter

from sqlalchemy import Connection, case, func, select

from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import Condition, Provenance, same_model
from hpo_batch.store.queries.late_ooms import late_ooms
from hpo_batch.store.queries.records import timestamp
from hpo_batch.store.schema import answers

NODE_FIELDS = ("host", "hits", "probes", "seconds_spent", "seconds_saved", "late_ooms", "last_late_oom_at")


def summarize(connection: Connection, asked: Provenance) -> AttrDict:
    of_answers = asked.conditions(answers)
    nodes = {node.host: node for node in _answers_by_node(connection, of_answers)}
    for row in sorted(late_ooms(connection, asked), key=itemgetter("created_us")):
        node = nodes.setdefault(row["host"], AttrDict(dict.fromkeys(NODE_FIELDS, 0), host=row["host"]))
        node.update(late_ooms=node.late_ooms + 1, last_late_oom_at=timestamp(row["created_us"]))
    model_count = connection.scalar(select(func.count(answers.c.signature.distinct())).where(*of_answers))
    return totals(list(nodes.values()), model_count or 0)


def totals(nodes: Sequence[AttrDict], model_count: int) -> AttrDict:
    """The nodes' sums, and the nodes: those with the most late OOMs first."""
    sums = {field: round(sum(node[field] for node in nodes), 3) for field in NODE_FIELDS[1:-1]}
    ranked = sorted(nodes, key=lambda node: (-node.late_ooms, node.host))
    return AttrDict(models=model_count, **sums, nodes=ranked)


def _answers_by_node(connection: Connection, conditions: Sequence[Condition]) -> list[AttrDict]:
    """Each node's counts and times. A hit saves the mean time of its model's probes, less its own."""
    probe = answers.alias()
    cost = select(func.avg(probe.c.seconds)).where(same_model(probe, answers), ~probe.c.hit).scalar_subquery()
    query = (
        select(
            answers.c.host,
            func.count(),
            func.count(case((answers.c.hit, 1))),
            func.sum(answers.c.seconds),
            func.sum(case((answers.c.hit, cost - answers.c.seconds))),
        )
        .where(*conditions)
        .group_by(answers.c.host)
    )
    return [
        AttrDict(
            host=host,
            hits=hits,
            probes=count - hits,
            seconds_spent=round(spent, 3),
            seconds_saved=round(max(saved or 0.0, 0.0), 3),
            late_ooms=0,
            last_late_oom_at=None,
        )
        for host, count, hits, spent, saved in connection.execute(query)
    ]
