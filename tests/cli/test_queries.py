import csv
import io
import os
import re
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import typer
from rich.cells import cell_len

import hpo_batch as hb
from hpo_batch.cli import app
from tests.store import lab, night
from tests.store.lab import LONG_GPU, probed, save

QUERIES = [["list"], ["show", "resnet"], ["fits", "resnet", "12"], ["stats"], ["forget", "resnet"]]
COMMANDS = typer.main.get_command(app).commands


@pytest.fixture
def store():
    """The lab, at ``$HPO_BATCH_STORE``."""
    return lab.fill(None)


def rows(ran):
    assert ran.code == 0, ran.err
    return list(csv.DictReader(io.StringIO(ran.out)))


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, **options)


def written_to(stdout, *command):
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    command = [sys.executable, "-m", "hpo_batch", *command]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=buffered)


def test_a_studys_list_holds_its_own_answers_and_hyperparameters(cli, monkeypatch):
    night.fill(None)
    monkeypatch.setenv("COLUMNS", "200")
    for study, own in (("monday", r"at least 16 .* lr=0.001"), ("Tuesday", r"at least 48 .* lr=0.09")):
        (line,) = [line for line in cli("list", "--study", study).out.splitlines() if "11111111" in line]
        assert re.fullmatch(rf"\(Net\) width=64 64,000 weights .*{own}", line)
    assert {row["study"] for row in rows(cli("list", "--study", "monday", "--format", "csv"))} == {"monday"}


def test_json_is_what_the_python_interface_returns(cli, store):
    assert cli("list", "--format", "json").json == store.results()
    assert cli("show", "resnet", "--format", "json").json == store.show("resnet")
    assert cli("fits", "resnet", "--batch-size", 12, "--format", "json").json == store.fits("resnet", 12)
    assert cli("stats", "--format", "json").json == store.stats()
    assert cli("forget", "--node", "laptop", "--format", "json").json == store.forget(host="laptop")


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ("--name resnet --card T4", [12]),
        ("--study text --param lr=1e-3 -p bias=true", [32]),
        ("--host node-2 --user ada --version 0.1.0", [64]),
        ("--since 10d --until 60h", [64]),
        ("--signature f1", [3]),
        ("res a100", [64]),
        ("--sort max_batch --reverse", [64, 32, 12, 3]),
        ("--sort -max-batch --limit 3 --page 2", [3]),
        ("--sort peak --offset 1 --limit 1 --all", [12, 32, 64]),
    ],
)
def test_list_filters_sorts_and_pages(cli, store, options, sizes):
    assert [int(row["max_batch"]) for row in rows(cli("list", "-f", "csv", *options.split()))] == sizes


def test_a_cut_list_says_so_beside_clean_json(cli, store):
    ran = cli("list", "--limit", 3, "--format", "json")
    assert len(ran.json) == 3
    assert "--page 2" in ran.err
    assert cli("list", "--limit", 4).err == ""


def test_a_table_tells_the_kinds_of_answer_apart(cli, store):
    save(store, lab.late_oom(64))
    save(store, probed("0e" * 32, LONG_GPU, 0, name="huge"))
    save(store, probed("1e" * 32, LONG_GPU, 7, "kernel", name="folded"))
    listed = cli("list").out
    for line in (
        r"bert .* at least 32 ",
        r"T4 +at most 12 ",
        r"under 64!",
        r"huge .* none fits +~",
        r"at most 7\*",
    ):
        assert re.search(line, listed)
    gpus = cli("fits", "resnet", 12).out
    assert re.search(r"\nT4 +16.0 GiB +12.0 GiB +measured at 12\n", gpus)
    assert re.search(r"\nL4 .* ~12.0 GiB +estimated from ", gpus)
    measured = rows(cli("fits", "resnet", 12, "--measured", "-f", "csv"))
    assert [gpu["device"] for gpu in measured] == ["T4", "A100-80GB"]
    assert {row["basis"] for row in rows(cli("show", "resnet", "-f", "csv"))} == {"measured", "estimated"}


def test_fits_tells_when_its_rows_rest_on_different_steps(cli, store):
    assert "signature" not in cli("fits", "resnet", 12).out
    save(store, probed("0e" * 32, LONG_GPU, 30, name="resnet"))
    assert re.search(r"measured at 30 +0e0e0e0e\n", cli("fits", "resnet", 12).out)


def test_show_has_the_curve_the_breakdown_the_observations_and_the_provenance(cli, store):
    shown = cli("show", "bert").out
    for part in (
        "Curve (estimated)",
        "activations 32.0 GiB",
        "Observations (measured)",
        "bob on node-2",
        "width=256",
    ):
        assert part in shown
    assert "newest 1" in cli("show", "resnet", "--limit", 1).err
    assert "never ran on that GPU" in cli("show", "bert", "--gpu", "T4").err


def test_every_table_fits_80_columns(cli, store):
    long = "très-long-模型-" * 12
    gpu = replace(LONG_GPU, device=f"NVIDIA {long}")
    save(
        store, probed("0e" * 32, gpu, 65536, "ceiling", name=long, params={long: long}), host=long, user=long
    )
    save(store, lab.late_oom(64), host=long)
    for query in [*QUERIES, ["show", long], ["fits", long, 1], ["forget", long]]:
        ran = cli(*query)
        assert ran.code == 0
        assert 0 < max(map(cell_len, ran.out.splitlines())) <= 80
        assert "…" not in ran.out


@pytest.mark.parametrize(
    "name", ["=1+1", "<script>", "[bold]", "[/red]", ":smile:", "@SUM(1)", "-2+3", " =1"]
)
def test_a_name_stays_text(cli, name):
    save(None, probed("0e" * 32, LONG_GPU, 7, name=name, study=name), host=name)
    for query in (["list"], ["show", "--", name], ["stats"], ["forget", "--", name]):
        assert name in cli(*query).out
    assert name in cli("show", "--", f"{name}x").err
    assert cli("list", "-f", "json").json[0]["name"] == name
    (row,) = rows(cli("list", "-f", "csv"))
    assert row["name"] == row["study"] == row["host"] == (f"'{name}" if name.strip()[0] in "=@-" else name)


def test_a_name_cannot_steer_the_terminal(cli):
    save(None, probed("0e" * 32, LONG_GPU, 7, name="a\x1b[2J\r\u202e\x9b"))
    for query in (["list"], ["list", "-f", "csv"], ["list", "-f", "json"], ["show", "0e0e"], ["show", "b"]):
        ran = cli(*query)
        assert "[2J" in ran.out + ran.err
        assert not set("\x1b\r\u202e\x9b") & set(ran.out + ran.err)


def test_an_empty_store_and_a_mistyped_name_get_a_helpful_line(cli, tmp_path):
    ran = cli("list", "--format", "json")
    assert (ran.json, "no store" in ran.err, "hpo-batch probe" in ran.err) == ([], True, True)
    assert cli("list", "--format", "csv").out.startswith("signature,name,device,")
    assert "no store" in cli("stats").err
    assert "hpo-batch probe" in cli("show", "resnet").err
    assert list(tmp_path.iterdir()) == []
    store = lab.fill(None)
    assert "Did you mean 'resnet'?" in cli("list", "--name", "resnte").err
    assert "Did you mean 'search'?" in cli("stats", "--study", "saerch").err
    assert "There is no" not in cli("list", "--name", "bert", "--gpu", "t4").err
    assert "no parameter 'widht'. Did you mean 'width'?" in cli("list", "-p", "lr=1", "-p", "widht=256").err
    for name in ("alexnet", "convnet", "net"):
        save(store, probed("0e" * 32, LONG_GPU, 7, name=name))
    assert cli("list", "--name", "net", "--gpu", "t4").err == "No result matches.\n"
    assert "past the end" in cli("list", "--page", 9).err
    store.forget(host="*", yes=True)
    assert "is empty" in cli("list").err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("show restnet", "Did you mean 'resnet'"),
        ("show f1", "needs 4 characters"),
        ("fits resnet", "Give one batch size"),
        ("list --param width", "NAME=VALUE"),
        ("list --since soon", "not a date"),
        ("list --store postgres:/lab:s3cret@host/db", "not a valid URL"),
        ("list --store .", "is a folder"),
        ("forget --yes", "Say what to forget"),
        ("forget bert --model resnet --yes", "Give one model"),
        ("import absent.jsonl", "No such file"),
        ("import ~no-such-user/all.jsonl", "no home folder"),
        ("export ~no-such-user/all.jsonl", "no home folder"),
    ],
)
def test_an_error_is_one_message(cli, store, command, cause):
    ran = cli(*command.split())
    assert ran.code in (1, 2)
    assert (ran.out, ran.err.count("\n")) == ("", 1)
    assert ran.err.startswith("Error: ") and cause in ran.err and "s3cret" not in ran.err


def test_a_store_in_trouble_is_an_error_and_not_an_empty_list(cli, tmp_path):
    (tmp_path / "corrupt.db").write_text("no database " * 100)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url in (
            tmp_path / "corrupt.db",
            f"postgresql://lab:s3cret@127.0.0.1:{closed.getsockname()[1]}/lab",
        ):
            ran = cli("list", "--format", "json", "--store", url)
            assert (ran.code, ran.out) == (1, "")
            assert "cannot be" in ran.err and "s3cret" not in ran.err


def test_list_show_and_fits_tell_of_an_oom_that_lowered_nothing(cli):
    night.run_trial(None, "sweep", 3, night.WIDE, 18, 0.1, "late_oom")
    assert "at least 18!" in cli("list", "--late-oom").out
    assert "measured at 18, but late OOM at 18" in cli("fits", night.WIDE, "1e1").out
    for command in (["show", night.WIDE], ["fits", night.WIDE, 10]):
        assert re.search(r"Out of memory in training\n.*\n +18 +sweep, trial 3", cli(*command).out)
    assert "such as 64 or 1e3" in " ".join(cli("fits", night.WIDE, "1.5").err.replace("│", "").split())


def test_the_fix_for_a_corrupt_file_speaks_of_no_server(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("hpo_batch.cli.doctor._worker", lambda device: ("ok", "skipped", None))
    (tmp_path / "store.db").write_text("not a database" * 100)
    ran = cli("doctor", "--store", tmp_path / "store.db")
    assert (ran.code, "corrupt" in ran.out, "server" in ran.out) == (1, True, False)


def test_forget_waits_to_be_told(cli, store):
    assert "Would remove 4 observations, 3 answers and 2 curves" in cli("forget", "resnet").out
    assert len(store.results()) == 4
    assert "Removed 4 observations" in cli("forget", "--model", "resnet", "--yes").out
    assert len(store.results()) == 2
    assert "nothing to forget" in cli("forget", "--older-than", "5y", "--yes").err


def test_every_name_of_one_step_is_shown_and_finds_it(cli):
    for name in ("first", "second", None):
        save(None, probed("0e" * 32, LONG_GPU, 7, name=name))
    assert "first, second" in cli("forget", "second").out
    assert re.findall(r"asked as +(.*)", cli("show", "second").out) in (
        ["first", "(Net)"],
        ["(Net)", "first"],
    )
    assert "(Net)" in cli("list").out
    assert cli("show", "(Net)").code == 0


def test_export_and_import_through_files_and_a_pipe(cli, store, tmp_path):
    assert "4 models, 7 observations and 5 answers" in cli("export", tmp_path / "all.jsonl").err
    piped = cli("export").out
    assert piped == (tmp_path / "all.jsonl").read_text()
    ran = python(
        "-m", "hpo_batch", "import", "-", "--store", tmp_path / "copy.db", input=piped.encode("utf-16")
    )
    assert ran.returncode == 0, ran.stderr
    assert hb.Store(tmp_path / "copy.db").results() == store.results()
    assert (
        cli("import", tmp_path / "all.jsonl", "--store", tmp_path / "copy.db", "-f", "json").json["new"] == 0
    )


def test_queries_import_nothing_heavy_and_survive_an_ascii_terminal(store):
    save(store, probed("0e" * 32, LONG_GPU, 7, name="模型"))
    script = f"""
import contextlib, sys
from hpo_batch.cli import main
for query in {[*QUERIES, ["export"]]}:
    with contextlib.suppress(SystemExit):
        main(query)
heavy = {{"torch", "optuna", "numpy", "alembic", "fastapi", "matplotlib"}}
print("imported:", sorted(heavy & set(sys.modules)))
"""
    ran = python("-c", script, env=os.environ | {"PYTHONIOENCODING": "ascii"}, text=True)
    assert (ran.returncode, "Error" in ran.stderr) == (0, False), ran.stderr
    assert ran.stdout.endswith("imported: []\n")


@pytest.mark.parametrize(("closed", "command"), [(1, ["list"]), (0, ["import", "-"])])
def test_a_closed_stream_is_one_message(closed, command):
    ran = python("-m", "hpo_batch", *command, preexec_fn=lambda: os.close(closed), text=True)
    assert (ran.returncode > 0, ran.stderr.count("\n"), "is closed" in ran.stderr) == (True, 1, True)


def test_a_reader_that_leaves_early_causes_no_noise(store):
    reading, writing = os.pipe()
    os.close(reading)
    for command in (["export"], ["stats", "-f", "json"]):
        assert written_to(writing, *command).stderr == ""
    os.close(writing)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's devices")
def test_a_full_disk_is_one_message_and_an_appended_export_keeps_what_was_there(store, tmp_path):
    with open("/dev/full", "w") as full:
        ran = written_to(full, "list", "-f", "csv")
    assert (ran.returncode, ran.stderr) == (1, "Error: [Errno 28] No space left on device\n")
    (tmp_path / "all.jsonl").write_text("earlier\n")
    with open(tmp_path / "all.jsonl", "a") as appended:
        written_to(appended, "export", "/dev/stdout")
    assert (tmp_path / "all.jsonl").read_text().startswith("earlier\n{")


def test_every_command_takes_a_store_and_has_help(cli):
    assert len(COMMANDS) == 14
    for name, command in COMMANDS.items():
        assert any("--store" in parameter.opts for parameter in command.params)
        assert cli(name, "--help").code == 0
    assert cli("--version").out == f"hpo-batch {hb.__version__}\n"
