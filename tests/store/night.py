"""A night's studies in a lab, for tests of the queries and the dashboard. The figures are made up."""

import time
from dataclasses import replace

from hpo_batch import Store
from hpo_batch.records import Origin
from hpo_batch.store import schema, upsert
from hpo_batch.store.exchange import Grant, TrialRecord
from hpo_batch.store.rows import rows_of_trial
from hpo_batch.units import GIB
from tests.store import lab
from tests.store.reports import A100, T4

NARROW, WIDE, HUGE = "11" * 32, "22" * 32, "33" * 32
# One model, to which each GPU gives another signature.
VIT_ON_T4, VIT_ON_A100 = "44" * 32, "55" * 32
# The width, and the largest batch under 70 GiB.
_MODELS = {NARROW: (64, 60), WIDE: (512, 20), HUGE: (4096, 0)}


def described(report, **changes):
    return replace(report, description=replace(report.description, **changes))


def save_trial(store, record, *, host="node-1", user="ada"):
    stamp = {"host": host, "username": user, "version": "0.1.0", "created_us": time.time_ns() // 1000}
    with Store(store).database.writing() as connection:
        upsert.merge(connection, schema.trials, [rows_of_trial(record)[schema.trials.name][0] | stamp])


def run_trial(store, study, number, signature, asked, lr, outcome, *, run="first", lowers=False, **who):
    """Store what a trial of a nameless model leaves. With ``lowers``, its OOM is held against the model."""
    width, most = _MODELS[signature]
    params, micro = {"width": width, "batch_size": asked, "lr": lr}, min(asked, most)
    origin = Origin(study=study, trial=number, params=params)
    bound = "ceiling" if asked <= most else "memory"
    reports = [lab.probed(signature, A100, micro, bound, name=None, origin=origin)]
    if lowers:
        reports.append(lab.late_oom(micro, signature, name=None, origin=origin))
    for report in reports:
        lab.save(store, described(report, parameter_count=1000 * width), **who)
    grant = Grant(
        signature=signature,
        name=None,
        device=A100.device,
        asked_batch=asked,
        batch_size={"split": asked, "too_big": 0}.get(outcome, micro),
        micro_batch_size=0 if outcome == "too_big" else micro,
        asked_bytes=asked * 70 * GIB // max(most, 1),
        peak_bytes=0 if outcome == "too_big" else micro * 68 * GIB // most,
        budget_bytes=70 * GIB,
    )
    message = "" if outcome == "fits" else f"The reason of {study} {number}."
    facts = {"params": params, "grant": grant, "outcome": outcome, "message": message}
    save_trial(store, TrialRecord(study=study, trial=number, run=run, **facts), **who)


def fill(url):
    """Two studies that meet the same models, and a transformer that was probed on two GPUs."""
    for signature, gpu, size, budget_gib in ((VIT_ON_T4, T4, 48, 13), (VIT_ON_A100, A100, 500, 70)):
        report = lab.probed(signature, gpu, 1, budget_gib=budget_gib, name="vit", study=None)
        lab.save(url, _scaled(report, size))
    run_trial(url, "monday", 0, NARROW, 16, 0.001, "fits")
    run_trial(url, "monday", 1, WIDE, 64, 0.002, "shrunk")
    run_trial(url, "monday", 2, WIDE, 80, 0.003, "split")
    run_trial(url, "monday", 3, HUGE, 8, 0.004, "too_big")
    run_trial(url, "monday", 4, WIDE, 18, 0.005, "late_oom", host="node-2")
    run_trial(url, "Tuesday", 0, NARROW, 48, 0.09, "fits", user="bob", host="node-2")
    run_trial(url, "Tuesday", 1, WIDE, 19, 0.08, "late_oom", user="bob", host="node-2", lowers=True)
    return Store(url)


def _scaled(report, size):
    """A probe that found ``size``, for a model that fills its budget with that many."""
    budget_bytes = report.limit.budget_bytes
    peak_bytes, (fits, oom) = budget_bytes * size // (size + 1), report.learned.observations
    seen = (
        replace(fits, batch_size=size, peak_bytes=peak_bytes, tensor_bytes=peak_bytes),
        replace(oom, batch_size=size + 1, peak_bytes=budget_bytes),
    )
    curve = replace(lab.reports.curve(peak_bytes // size), caching=True)
    learned = replace(report.learned, observations=seen, curves={("train", ""): curve})
    return replace(
        report, learned=learned, limit=replace(report.limit, max_batch=size, peak_bytes=peak_bytes)
    )
