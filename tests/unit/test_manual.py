"""The manual points only at things that exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TOP_FOLDERS = "pipeline|actors|training|serving|datastore|conf|tests|deploy"
EXAMPLES = {"serving/spec_decode/proposers/bigrams.py", "conf/method/NAME.yaml"}

pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)$", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_page_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or anchor in anchors(linked)


def test_every_file_that_it_names_exists(page):
    named = set(re.findall(rf"`((?:{TOP_FOLDERS})/[\w./-]*)`", page.read_text()))
    assert [path for path in named - EXAMPLES if not (ROOT / path).exists()] == []
