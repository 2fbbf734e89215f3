"""The manual's examples run and print what it shows, and all that it names exists."""

import dataclasses
import inspect
import math
import re
import shlex
from importlib.util import find_spec

import pytest
import typer

import hpo_batch as hb
from hpo_batch.cli import app
from hpo_batch.errors import HpoBatchWarning
from tests import manual
from tests.integrations.conftest import quick_small_models  # noqa: F401
from tests.manual import FENCE, PAGES, README, ROOT

# The bytes that kernels take, and with them the sizes, differ a little between CPUs and versions of torch.
TOLERANCE = 0.1
NUMBER = r"\d+(?:\.\d+)?"
SIGNATURE = re.compile(r"\b[0-9a-f]{8,}\b")
LINK = re.compile(r"\[([^\]]*)\]\((?!https?:)([^)#]*)#?([^)]*)\)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def is_printed(shown, printed):
    """Whether the words are the same and the numbers near. White space and signatures may differ."""
    shown, printed = ("".join(SIGNATURE.sub("", text).split()) for text in (shown, printed))
    parts = [map(re.escape, re.split(NUMBER, part)) for part in shown.split("...")]
    found = re.fullmatch(".*?".join(f"({NUMBER})".join(words) for words in parts), printed)
    return found is not None and all(
        math.isclose(float(ours), float(theirs), rel_tol=TOLERANCE)
        for ours, theirs in zip(re.findall(NUMBER, shown), found.groups(), strict=True)
    )


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", manual.PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run_without_a_warning_and_print_what_is_shown(page, tmp_path, recwarn):
    results = manual.run(page, tmp_path)
    wrong = [text for example, text in results if example.shown and not is_printed(example.shown, text)]
    assert not wrong, "\n".join(["The page shows something else than:", *wrong])
    assert [str(each.message) for each in recwarn if each.category is HpoBatchWarning] == []


@pytest.mark.parametrize(
    ("printed", "is_same"),
    [
        ("At most 100\nof 2.0 GiB, and more", True),
        ("At most 104 of 2.1 GiB", True),
        ("At most 120 of 2.0 GiB", False),
        ("At least 100 of 2.0 GiB", False),
        ("", False),
    ],
)
def test_an_output_is_compared_by_its_words_and_numbers(printed, is_same):
    assert is_printed("At most 100 of 2.0 GiB...", printed) == is_same


@each_page
def test_no_block_of_python_escapes_the_run(page):
    blocks = FENCE.findall(page.read_text())
    assert {language for language, _ in blocks} <= {"", "python", "text", "console", "sh", "sql"}
    assert not re.search(r"```|~~~|\n\n {4}", prose_of(page)), "Start each block with ``` at the margin."


@each_page
def test_links_lead_to_a_file_a_heading_or_a_definition(page):
    for label, path, anchor in LINK.findall(prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
        if target.suffix == ".py":
            for name in label.strip("`").split("."):
                assert re.search(rf"(def|class) {name}\b|\n{name} = ", target.read_text()), label


def test_the_readme_links_to_every_page():
    linked = {ROOT / path for _, path, _ in LINK.findall(prose_of(README))}
    assert set(PAGES) - {README} <= linked


def test_every_page_of_the_manual_has_an_example_that_runs():
    without = {page.name for page in ROOT.glob("docs/*.md") if page not in manual.PAGES_WITH_EXAMPLES}
    assert without == {"architecture.md", "benchmarks.md"}


@each_page
def test_named_files_modules_and_make_targets_exist(page):
    text = page.read_text()
    for path in re.findall(r"`((?:[\w.]+/)+(?:\w+\.\w+)?)`", text):
        assert path.endswith(".env") or (ROOT / path).exists() or (ROOT / "hpo_batch" / path).exists(), path
    assert [name for name in re.findall(r"python -m ([\w.]+)", text) if not find_spec(name)] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|sh\n|^)make ([\w-]+)(?:`|$|  )", text, re.MULTILINE)) <= set(targets)


@each_page
def test_named_functions_commands_and_options_exist(page):
    text, commands = page.read_text(), typer.main.get_command(app).commands
    assert set(re.findall(r"\bhb\.(\w+)", text)) <= set(hb.__all__)
    for name, rest in re.findall(r"(?:^\$ |`|\| )hpo-batch (\w+)([^|#`\n]*)", as_console(text), re.MULTILINE):
        known = {option for parameter in commands[name].params for option in parameter.opts}
        assert {word for word in shlex.split(rest) if word.startswith("--")} <= known


def as_console(text):
    """With a prompt before each line of a shell block."""
    return FENCE.sub(lambda block: re.sub(r"(?m)^", "$ ", block[2]) if block[1] == "sh" else block[2], text)


def test_the_reference_has_every_public_name_argument_and_attribute():
    named = set(re.findall(r"`(?:hb\.)?(\w+)", (ROOT / "docs" / "api.md").read_text()))
    arguments = {name for kind in (hb.Workload, hb.Prober) for name in inspect.signature(kind).parameters}
    attributes = {field.name for kind in (hb.Limit, hb.Plan) for field in dataclasses.fields(kind)}
    assert {name for name in {*hb.__all__, *arguments, *attributes} if not name.startswith("_")} <= named
