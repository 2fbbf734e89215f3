"""The manual's pages, and a runner for their examples."""

import io
import re
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import pytest

from hpo_batch import cli

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
MOST_TRIALS = 2
FENCE = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)


class Example(NamedTuple):
    """Python code or a command, and its output if the page shows one."""

    is_command: bool
    code: str
    shown: str | None = None


def examples_of(page):
    examples = []
    for language, body in FENCE.findall(page.read_text()):
        if language == "python":
            examples.append(Example(False, body))
        elif language == "console":
            examples.append(Example(True, *body.split("\n", 1)))
        elif language == "text":
            assert examples and examples[-1].shown is None, f"No example prints this: {body}"
            examples[-1] = examples[-1]._replace(shown=body)
    return examples


PAGES_WITH_EXAMPLES = [page for page in PAGES if examples_of(page)]


def with_few_trials(code, most=MOST_TRIALS):
    return re.sub(r"n_trials=(\d+)", lambda found: f"n_trials={min(int(found[1]), most)}", code)


def run(page, folder):
    """Run a page's examples in order, as a notebook would. Returns each with what it printed."""
    script, results = ModuleType("__main__"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("COLUMNS", "80")
        patch.setattr(sys, "path", list(sys.path))
        patch.setitem(sys.modules, "__main__", script)
        for example in examples_of(page):
            with redirect_stdout(io.StringIO()) as printed:
                if example.is_command:
                    _run_command(example.code)
                else:
                    _run_python(example.code, page, script)
            results.append((example, printed.getvalue()))
    for file in folder.glob("*.py"):  # a command has imported it
        sys.modules.pop(file.stem, None)
    if study := getattr(script, "study", None):
        assert "FAIL" not in {trial.state.name for trial in study.trials}
    return results


def _run_python(code, page, script):
    if file := re.match(r"# (\w+\.py)\n", code):
        Path(file[1]).write_text(code)
    exec(compile(with_few_trials(code), page.name, "exec"), vars(script))


def _run_command(line):
    prompt, program, *arguments = shlex.split(line)
    assert (prompt, program) == ("$", "hpo-batch")
    with pytest.raises(SystemExit) as exited:
        cli.main(arguments)
    assert exited.value.code == 0, line
