"""The manual's pages, parsed: their code blocks, links and headings."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]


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


def links(page):
    inline = [child for token in _tokens(page) for child in token.children or ()]
    return [target for token in inline if (target := token.attrGet("href") or token.attrGet("src"))]


def anchors(page):
    """As GitHub derives them from headings."""
    return {
        re.sub(r"[^\w\- ]", "", token.content.lower()).replace(" ", "-")
        for before, token in itertools.pairwise(_tokens(page))
        if before.type == "heading_open"
    }
