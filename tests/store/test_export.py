import gzip
import io
import json
import os
import tempfile
import tracemalloc
from dataclasses import replace
from functools import partial

import pytest

import hpo_batch as hb
from hpo_batch.store import curve_format, jsonl, results, schema, upsert
from hpo_batch.units import MIB
from tests.store import lab
from tests.store.lab import RESNET, probed, save
from tests.store.reports import A100, T4, curve, measured, observation, stored

TABLES = (*upsert.DATA_TABLES, schema.parameters, schema.results)
ENDLESS_CURVE = replace(curve(), events=(0,) * 20_000, anchors=tuple((n, 1) for n in range(1, 20_000)))


def contents(store):
    return {table.name: stored(store.database.address.url, table) for table in TABLES}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    store = lab.fill(tmp_path_factory.mktemp("export") / "source.db")
    save(store, lab.late_oom(64), host="node-9")
    for number, name in enumerate([*lab.HOSTILE_NAMES, "line\nbreak\u2028\r", "🙂"]):
        params = {name: name, "big": 2**70, "third": 1 / 3}
        save(store, probed(f"{number:064x}", T4, 5, name=name, params=params, seconds=0.1 + 0.2), host=name)
    return store


@pytest.fixture(scope="module")
def exported(source):
    text = io.StringIO()
    source.export(text)
    return text.getvalue()


@pytest.fixture
def target(tmp_path):
    return hb.Store(tmp_path / "target.db")


def test_there_and_back_loses_nothing_and_a_second_import_changes_nothing(
    source, store_url, target, tmp_path
):
    there, out, back = hb.Store(store_url), tmp_path / "out.jsonl", tmp_path / "back.jsonl"
    row_count = sum(source.export(out).values())
    assert row_count == len(out.read_bytes().splitlines())
    assert there.import_(out) == {"rows": row_count, "new": row_count}
    assert contents(there) == contents(source)
    assert there.import_(out) == {"rows": row_count, "new": 0}
    assert contents(there) == contents(source)
    there.export(back)
    assert back.read_bytes() == out.read_bytes()
    target.import_(back)
    assert (target.results(), target.stats()) == (source.results(), source.stats())


def test_two_stores_merge_to_the_same_in_either_order(tmp_path):
    first, second = hb.Store(tmp_path / "first.db"), hb.Store(tmp_path / "second.db")
    save(first, probed(RESNET, A100, 32, "ceiling", name="resnet"))
    save(first, probed(RESNET, A100, 64, name="resnet"))
    save(second, lab.late_oom(64), host="node-2")
    save(second, probed(RESNET, T4, 12, budget_gib=13, name="resnet"), host="node-2")
    first.export(tmp_path / "first.jsonl")
    second.export(tmp_path / "second.jsonl")
    first.import_(tmp_path / "second.jsonl")
    second.import_(tmp_path / "first.jsonl")
    assert contents(first) == contents(second)
    assert [(one.max_batch, one.late_oom_batch) for one in first.results(sort="max_batch")] == [
        (12, None),
        (32, 64),
    ]


@pytest.mark.parametrize(
    "saved_again",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n\r\n \t\r\n")).encode(),
        lambda text: text.replace("\n", "\r").rstrip().encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: (text + text).encode(),
        lambda text: "\n".join(reversed(text.split("\n"))).encode(),
        lambda text: "\n".join(
            json.dumps(json.loads(line), sort_keys=True, ensure_ascii=False) for line in text.splitlines()
        ).encode(),
    ],
    ids=["BOM, CRLF, blanks", "CR", "PowerShell", "no BOM", "joined", "reordered", "reformatted"],
)
def test_a_file_saved_again_imports_the_same(source, exported, target, saved_again):
    stream = io.BytesIO(saved_again(exported))
    target.import_(stream)
    assert contents(target) == contents(source)
    assert not stream.closed


def changed(exported, table, **fields):
    row = next(row for row in map(json.loads, exported.splitlines()) if row["table"] == table)
    return json.dumps({name: value for name, value in (row | fields).items() if value is not ...}).encode()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"format":1,"table":"answ', "not JSON"),
        (b"[1, 2]", "no object"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[" + b"[]," * 1_000_000 + b"[]]", "arrays and objects"),
        (b'{"format":1,"table":["leases"]}', "none of"),
        (b'{"format":1,"table":"answers","seconds":' + b"9" * 5000 + b"}", "digits"),
        (b"\xff\xfe\x00", "not JSON"),
        (("answers", {"format": 2}), "Upgrade"),
        (("answers", {"colour": "red"}), 'no field "colour"'),
        (("answers", {"max_batch": ...}), '"max_batch" is missing'),
        (("answers", {"max_batch": "64"}), "whole number"),
        (("answers", {"max_batch": True}), "whole number"),
        (("answers", {"max_batch": -1}), "whole number"),
        (("answers", {"max_batch": 1.5}), "whole number"),
        (("answers", {"peak_bytes": 2**63}), "whole number"),
        (("answers", {"created_us": 2**62}), "created_us"),
        (("answers", {"seconds": float("nan")}), "seconds"),
        (("answers", {"bound": "colour"}), "one of memory"),
        (("answers", {"params": "[]"}), "JSON object"),
        (("answers", {"params": '{"lr": NaN}'}), "JSON object"),
        (("answers", {"params": '{"name": "\\ud800"}'}), "JSON object"),
        (("answers", {"params": json.dumps(dict.fromkeys(range(1001)))}), "at most 1,000 names"),
        (b'{"attempts":"' + rb"\u005b" * 1_000_001 + b'"}', "arrays and objects"),
        (("answers", {"name": "x" * 256}), "too long"),
        (("answers", {"name": "a\0b"}), "NUL"),
        (("answers", {"name": "\udce9"}), "UTF-8"),
        (("answers", {"signature": "00ff"}), "its model is neither"),
        (("models", {"environment": "00ff"}), "its environment is neither"),
        (("observations", {"exact": "false"}), "true or false"),
        (("observations", {"batch_size": 0}), "from 1"),
        (("curves", {"curve": '{"format":1}'}), "not a memory curve"),
        (("curves", {"curve": curve_format.to_json(ENDLESS_CURVE)}), "too many anchors"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named_and_nothing_is_imported(exported, target, tmp_path, line, cause):
    good = exported.encode().splitlines()
    bad = line if isinstance(line, bytes) else changed(exported, line[0], **line[1])
    (tmp_path / "in.jsonl").write_bytes(b"\r\n".join([*good, b"", bad, *good]))
    with pytest.raises(hb.Error, match=rf"in\.jsonl, line {len(good) + 2}: .*{cause}") as caught:
        target.import_(tmp_path / "in.jsonl")
    assert len(str(caught.value)) < len(str(tmp_path)) + 300
    assert not target.database.path.exists()


def test_an_endless_line_is_refused_without_reading_it_all(target):
    class Endless(io.RawIOBase):
        served = 0

        def readable(self):
            return True

        def readinto(self, buffer):
            buffer[:] = b"x" * len(buffer)
            self.served += len(buffer)
            return len(buffer)

    endless = Endless()
    with pytest.raises(hb.Error, match="line 1: it is too long"):
        target.import_(endless)
    assert endless.served < 2 * jsonl.LONGEST_LINE


def test_long_lines_are_not_held_together(exported, target, tmp_path):
    line = changed(exported, "answers", params=json.dumps({"note": "x" * MIB}))
    (tmp_path / "in.jsonl").write_bytes(b"\n".join([line] * 40 + [b"bad"]))
    tracemalloc.start()
    with pytest.raises(hb.Error, match="line 41"):
        target.import_(tmp_path / "in.jsonl")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20 * MIB


def test_a_full_temporary_folder_is_named(exported, target, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", partial(open, "/dev/full", "r+b"))
    with pytest.raises(hb.Error, match=rf"{tempfile.gettempdir()}.*No space left.*TMPDIR"):
        target.import_(io.StringIO(exported))
    assert not target.database.path.exists()


def test_a_file_of_another_kind_is_refused(source, exported, target, tmp_path):
    (tmp_path / "packed").write_bytes(gzip.compress(exported.encode()))
    for path, cause in [
        (source.database.path, "line 1: it is not JSON"),
        (tmp_path / "packed", "line 1: it is not JSON"),
        (tmp_path / "absent", "No such file"),
        (tmp_path, "directory|denied"),
    ]:
        with pytest.raises(hb.Error, match=cause):
            target.import_(io.StringIO(exported), path)
    assert not target.database.path.exists()


def test_rows_may_refer_to_models_that_are_already_stored(source, exported, target):
    parts = [[], []]
    for line in exported.splitlines(keepends=True):
        parts[json.loads(line)["table"] in ("observations", "answers")].append(line)
    for part in parts:
        target.import_(io.StringIO("".join(part)))
    assert contents(target) == contents(source)


def test_an_import_that_is_interrupted_leaves_the_store_as_it_was(exported, store_url, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    store = hb.Store(store_url)
    save(store, probed("99" * 32, A100, 7))
    before = contents(store)
    monkeypatch.setattr(results, "rebuild", interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.import_(io.StringIO(exported))
    assert contents(store) == before


def test_a_failed_export_leaves_the_last_one(source, tmp_path, monkeypatch):
    def fill_the_disk(table, row):
        if table == "answers":
            raise OSError(28, os.strerror(28))
        return "row\n"

    (tmp_path / "out.jsonl").write_text("the last export")
    monkeypatch.setattr(jsonl, "write_line", fill_the_disk)
    with pytest.raises(hb.Error, match="No space left"):
        source.export(tmp_path / "out.jsonl")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("out.jsonl", "the last export")
    ]


def test_an_export_never_replaces_the_store(source, tmp_path):
    (tmp_path / "link").symlink_to(source.database.path)
    with pytest.raises(hb.Error, match="the store itself"):
        source.export(tmp_path / "link")
    with pytest.raises(hb.Error, match="No such file"):
        source.export(tmp_path / "absent" / "out.jsonl")


def test_an_export_never_replaces_another_store(source, tmp_path):
    other = lab.fill(tmp_path / "lab.db")
    with pytest.raises(hb.Error, match=r"is a database.*--store"):
        source.export(tmp_path / "lab.db")
    assert len(other.results()) == 4


def test_an_export_is_one_snapshot_of_a_busy_server(server, target):
    class Interrupted(io.StringIO):
        def write(self, line):
            if '"table":"curves"' in line and not store.results("late"):
                save(store, probed("77" * 32, T4, 7, name="late"))
            return super().write(line)

    store, text = lab.fill(server.new_database()), Interrupted()
    store.export(text)
    target.import_(io.StringIO(text.getvalue()))
    assert (len(target.results()), len(store.results())) == (4, 5)


def test_an_export_holds_no_more_in_memory_for_a_larger_store(tmp_path):
    peaks = []
    for observations in (1500, 6000):
        store = hb.Store(tmp_path / f"{observations}.db")
        for model in range(observations // 50):
            save(store, measured(*map(observation, range(1, 51)), signature=f"{model:064x}"))
        tracemalloc.start()
        store.export(tmp_path / "out.jsonl")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
