"""Every page can be found. `make docs` builds the site."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md")}


def test_the_sites_navigation_lists_exactly_the_pages():
    assert set(re.findall(r"[\w/-]+\.md", (ROOT / ".mkdocs.yml").read_text())) == PAGES


def test_the_readme_links_every_page_of_the_manual():
    linked = set(re.findall(r"\(docs/([\w/-]+\.md)", (ROOT / "README.md").read_text()))
    assert {page for page in PAGES - linked if not page.startswith("reference/")} == set()


def test_the_reference_covers_every_package():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    packages = {source.parent.name for source in ROOT.glob("packages/*/src/*/__init__.py")}
    assert packages - set(re.findall(r"^::: (\w+)$", pages, re.MULTILINE)) == set()
