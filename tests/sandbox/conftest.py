import importlib
import sys
import textwrap
import uuid

import pytest

from tests.sandbox.savers import fill


@pytest.fixture
def folder(tmp_path):
    return fill(tmp_path / "work")


@pytest.fixture(params=["process", "inline"])
def isolation(request):
    return request.param


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module of the user's. Returns it or, if it is not to be imported yet, its name."""
    name = f"helpers_{uuid.uuid4().hex}"
    monkeypatch.syspath_prepend(tmp_path)

    def write(source, imported=True):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(name) if imported else name

    yield write
    sys.modules.pop(name, None)
