"""What a user runs first, on `cuda`: the demo's study, the manual's examples and the GPU benchmark."""

import builtins
import re
import symtable
from pathlib import Path

import pytest

import hpo_batch as hb
from benchmarks import gpu as benchmark
from studies import digits
from tests import null_gpu

pytestmark = pytest.mark.null_gpu(gpu="H100", shared=True)

ROOT = Path(__file__).parents[2]
MOST_TRIALS = 3
ELLIPSIS = re.compile(r"[=(,:] ?\.\.\.|^\s*\.\.\.", re.MULTILINE)
# A server, a store that something else has filled, a download, or a launcher of ranks.
NEEDS_MORE = re.compile(r"://|\bStore\(|from_pretrained|download=|load_dataset|init_process_group")


def names_in(table):
    """The global names that some code reads, and those that it defines."""
    symbols = [symbol for symbol in table.get_symbols() if symbol.is_global()]
    read = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
    defined = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    for child in table.get_children():
        read |= names_in(child)[0]
    return read, defined


def script_of(page):
    """A page's Python blocks, less those that need more than a GPU or use names that the page lacks."""
    known, blocks = set(dir(builtins)), []
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if ELLIPSIS.search(block) or NEEDS_MORE.search(block):
            continue
        read, defined = names_in(symtable.symtable(block, page.name, "exec"))
        if read <= known | defined:
            known |= defined
            blocks.append(block)
    return re.sub(r"n_trials=\d+", f"n_trials={MOST_TRIALS}", "\n".join(blocks))


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if script_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_of_the_manual_runs(gpu, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    exec(compile(script_of(page), page.name, "exec"), scope)
    if study := scope.get("study"):
        assert "FAIL" not in {trial.state.name for trial in study.trials}


def test_the_manual_has_scripts():
    assert any("hb.guard" in script_of(page) for page in PAGES)


def test_the_demo_fits_shrinks_and_prunes_with_no_oom_in_training():
    study = digits.main(["--short"])
    outcomes = {trial.user_attrs["hpo_batch:outcome"] for trial in study.trials}
    assert outcomes == {"fits", "shrunk", "too_big"}
    assert hb.Prober().device.type == "cuda" and len(study.trials) == digits.SHORT_TRIALS


def test_the_demo_learns():
    if null_gpu.active():
        pytest.skip("Only for a real GPU (make test-gpu): the null GPU computes no values")
    assert digits.main(["--short"]).best_trial.user_attrs["accuracy"] > 0.2


def test_the_benchmark_meets_its_targets_and_says_where_it_ran(capsys):
    has_missed = benchmark.main(["--small", "resnet50"])
    printed = capsys.readouterr().out
    assert not has_missed, printed
    assert ("This is the null GPU" in printed) == null_gpu.active()


def test_the_benchmark_records_only_a_real_gpu(tmp_path, capsys):
    folder = tmp_path / "recordings"
    if null_gpu.active():
        with pytest.raises(SystemExit):
            benchmark.main(["--record", str(folder)])
        assert "this is the null GPU" in capsys.readouterr().err
    else:
        benchmark.main(["--record", str(folder), "--small", "resnet50"])
    assert len(list(folder.glob("*.json.gz"))) == (0 if null_gpu.active() else 1)
