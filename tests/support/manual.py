"""The manual's pages, parsed: their code, links and headings."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


class Block(NamedTuple):
    language: str
    text: str
    #: How many lines of the page come before its first.
    offset: int
    is_fragment: bool = False


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page):
    for before, token in itertools.pairwise(_tokens(page)):
        if token.type == "fence":
            is_fragment = before.content.strip() == "<!-- fragment -->"
            yield Block(token.info, token.content, token.map[0] + 1, is_fragment)
        elif token.type == "html_block" and token.content.startswith("<!-- run\n"):
            code = token.content.removeprefix("<!-- run\n").rstrip().removesuffix("-->")
            yield Block("python", code, token.map[0] + 1)


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in _inline(page))
    return [target for target in targets if target]


def code_spans(page):
    """The text between each pair of backticks."""
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def anchors(page):
    """As GitHub derives them from headings."""
    return {
        re.sub(r"[^\w\- ]", "", token.content.lower()).replace(" ", "-")
        for before, token in itertools.pairwise(_tokens(page))
        if before.type == "heading_open"
    }
