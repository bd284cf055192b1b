"""The manual keeps up with the code."""

import re
import runpy
from pathlib import Path

import pytest

from fastrl.cli import _COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_the_tables_that_follow_from_the_configs_are_current():
    tables = runpy.run_path(ROOT / "docs/tables.py")
    for path in tables["PAGES"]:
        assert tables["refreshed"](path.read_text()) == path.read_text(), "run docs/tables.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_every_page_and_command_is_listed():
    readme, reference = PAGES[0].read_text(), (ROOT / "docs/reference.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in _COMMANDS if not re.search(f"`{name}[ `]", reference)] == []
