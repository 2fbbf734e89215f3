import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_the_examples_on_probing_run():
    scope = {"__name__": "__main__"}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "probing.md").read_text(), re.DOTALL):
        exec(code, scope)
    assert scope["limit"].bound == "memory"
    assert scope["plan"].accumulation_steps > 1


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
