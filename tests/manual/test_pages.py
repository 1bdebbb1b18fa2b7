"""Each page's links lead somewhere, and its commands exist."""

import re

import pytest
import typer

from mlgo.cli.app import app
from tests.manual.pages import PAGES, ROOT, blocks, read

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", read(page))
    for target, part in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if part:
            assert part in map(anchor, re.findall(r"^#+ (.*)", read(linked), re.MULTILINE))


def test_the_readme_leads_to_every_page():
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in read("README.md")
    ] == []


@each_page
def test_commands_and_their_flags_exist(page):
    commands = typer.main.get_command(app).commands
    lines = [line for block in blocks(read(page), "sh") for line in block.text.splitlines()]
    for line in (line.partition(" #")[0] for line in lines):
        if ours := re.search(r"(?:^| )mlgo (\S+)(.*)", line):
            known = {flag for parameter in commands[ours[1]].params for flag in parameter.opts}
            assert set(re.findall(r" (--?[a-z-]+)", ours[2])) <= known, line
        elif script := re.search(r"scripts/\S+", line):
            source = read(script[0])
            assert all(f'"{flag}"' in source for flag in re.findall(r" (--[a-z-]+)", line)), line
