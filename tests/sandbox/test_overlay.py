"""Random file operations give the same results in the sandbox as on a real copy of the folder."""

import os
import random
import shutil
from pathlib import Path

import pytest

from hpo_batch.sandbox.lifecycle import sandboxed_thread
from tests.sandbox.savers import hashes

PATHS = ["a", "b", "f", "link", "a/f", "a/b", "a/b/f", "b/f", "b/a", "link/f", "link/b", "a/../f", "a/b/../g"]


def write(mode):
    def operation(path, text):
        with open(path, mode) as file:
            file.write(text)

    return operation


def within_folder(path, _):
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.close(os.open("g", os.O_CREAT | os.O_WRONLY, dir_fd=descriptor))
        os.rename("g", "f", src_dir_fd=descriptor, dst_dir_fd=descriptor)
        return sorted(os.listdir(descriptor))
    finally:
        os.close(descriptor)


OPERATIONS = [
    *map(write, ["w", "a", "x", "r+"]),
    *(os.replace, os.rename, os.symlink, shutil.copy2, shutil.move, within_folder),
    *(
        lambda path, _, f=f: f(path)
        for f in (os.mkdir, os.mkdir, os.rmdir, os.remove, shutil.rmtree, os.readlink)
    ),
    lambda path, _: os.truncate(path, 2),
    lambda path, _: os.path.relpath(os.path.realpath(path)),
    lambda path, _: sorted((entry.path, entry.is_dir()) for entry in os.scandir(path)),
]


def content():
    paths = [Path(folder, name) for folder, folders, files in os.walk(".") for name in folders + files]
    return {
        path: os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_text() for path in paths
    }


def results(seed):
    generator = random.Random(seed)
    for _ in range(40):
        operation, paths = generator.choice(OPERATIONS), generator.choices(PATHS, k=2)
        try:
            result = operation(*paths)
        except OSError:
            result = "failed"
        yield operation, paths, result, content()


@pytest.mark.parametrize("seed", range(40))
def test_the_view_follows_the_real_file_system(tmp_path, monkeypatch, seed):
    for folder in (tmp_path / "real", tmp_path / "probed"):
        (folder / "a" / "b").mkdir(parents=True)
        (folder / "link").symlink_to("a")
        for name in ("f", "a/f", "a/b/f"):
            (folder / name).write_text(f"old {name}")
    monkeypatch.chdir(tmp_path / "real")
    expected = list(results(seed))
    monkeypatch.chdir(folder)
    before = hashes(folder)
    with sandboxed_thread([]):
        for found, wanted in zip(results(seed), expected, strict=True):
            assert found == wanted
    assert hashes(folder) == before
