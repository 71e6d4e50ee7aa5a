"""The code blocks of the README and the manual."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
GUIDES = ["docs/own-data.md", "docs/robot-arm.md", "docs/adding-a-method.md", "docs/sweep.md"]


class Block(NamedTuple):
    language: str
    options: dict[str, str]
    """From the opening line: `title="FILE"` for a file, `exit=1` for a failure, `background` for a server."""
    text: str

    def commands(self):
        """The words of each line of a shell block."""
        lines = re.sub(r"\w+=\$\((copt .*)\)", r"\1", self.text.replace("\\\n", " ")).splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def tokens_of(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def blocks_of(page):
    blocks = []
    for token in tokens_of(page):
        if token.type == "fence":
            language, *options = shlex.split(token.info) or [""]
            options = dict(option.partition("=")[::2] for option in options)
            blocks.append(Block(language.replace("bash", "sh"), options, token.content))
    return blocks
