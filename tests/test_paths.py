from pathlib import Path

import pytest

from hpo_batch.errors import UsageError
from hpo_batch.paths import parse_path


@pytest.mark.parametrize("typed", ["~/a b", '"$HOME"/a b', "'${HOME}/a b'", ' "~/a b"\r', "'~'/a b"])
def test_a_path_means_what_a_shell_would_have_made_of_it(typed, monkeypatch):
    monkeypatch.setenv("HOME", "/home/lab")
    assert parse_path(typed) == Path("/home/lab/a b")


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("postgresql://lab:hunter2@db/lab", "URL"),
        ("s3://bucket/a.jsonl", "URL"),
        ("ada@node-1:/data/a", "another host"),
        ("node-1:~/a", "another host"),
        ('"/data/a', "quote"),
        ('data/a"', "quote"),
        ("\u201c/data/a\u201d", "quote"),
        ('/data/"my lab"/a', "quote"),
        ("/data/my\\ lab/a", "escaped space"),
        ("/data/a # the lab's", "comment"),
        ("$(pwd)/a", "shell"),
        ("`pwd`/a", "shell"),
        ("${HOME:-/data}/a", "shell"),
        ("%USERPROFILE%/a", "Windows"),
        ('""', "empty"),
    ],
)
def test_what_would_be_a_stray_file_is_refused_and_not_quoted(typed, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        parse_path(typed)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("typed", ["ada's runs/a", "12:30/a", "./node:/a", "5%/a", "the 90s'"])
def test_a_name_that_only_resembles_those_is_a_path(typed):
    assert parse_path(typed) == Path(typed)
