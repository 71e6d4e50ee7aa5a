"""Every block of every page is understood by today's code, and every link leads somewhere. Nothing is trained."""

import ast
import re
import subprocess
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from doc_blocks import PAGES, ROOT, blocks_of, tokens_of

from benchmarks.__main__ import names
from copt.methods import build_method
from copt_service.cli import parse
from copt_service.experiment import load_experiment
from copt_service.theory.sweep import load_sweep
from copt_service.tuning import check_resumable


def check_experiment(source, overrides=()):
    if source.endswith(".yaml") and not Path(source).exists():  # the reader's own file
        Path(source).write_text("env: Pendulum-v1")
    experiment = load_experiment(source, overrides)
    if ours := [name for name in experiment.method if ":" not in name]:
        known = {key for name in ours for key in (name, *build_method(name).names())}
        assert len(ours) < len(experiment.method) or set(experiment.hyperparameters) <= known


def check_command(words):
    match words:
        case ["copt", *arguments]:
            args = parse(arguments)
            if arguments[0] in ("run", "submit"):
                check_experiment(args.experiment, args.overrides)
            elif "resume" in arguments[:2]:
                check_resumable(args.overrides)
        case ["python", "-m", "benchmarks", *arguments]:
            assert {word for word in arguments if not word.startswith("-")} <= set(names())
        case ["python", "-m", module, *_] if module.startswith("benchmarks."):
            assert find_spec(module)
    for word in words:
        if word.startswith(("scripts/", "deploy/", "tests/", "docs/", "benchmarks/")) and not set(word) & set("{*)"):
            assert (ROOT / word.partition("::")[0]).exists(), word


def check_python(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("copt"):
            exec(ast.unparse(node), {})


def check_yaml(text):
    keys = yaml.safe_load(text)
    if "mdp" in keys:
        Path("block.yaml").write_text(text.replace("mine.npz", "lock"))
        load_sweep("block.yaml", [])
    else:
        Path("block.yaml").write_text(text + "env: Pendulum-v1" * ("env" not in keys))
        check_experiment("block.yaml")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)])
def test_each_block_is_valid(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks_of(page):
        if title := block.options.get("title"):
            Path(title).write_text(block.text)
        if block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
            for words in block.commands():
                check_command(words)
        else:
            {"python": check_python, "yaml": check_yaml, "toml": tomllib.loads, "text": str}[block.language](block.text)


def anchors_of(page):
    tokens = tokens_of(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    inline = [child for token in tokens_of(page) for child in token.children or []]
    links = [token.attrs.get("href") or token.attrs.get("src") for token in inline]
    return [
        link for link in [*links, *re.findall(r'src="(.+?)"', (ROOT / page).read_text())] if link and ":" not in link
    ]


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_each_link_leads_somewhere(page):
    broken = []
    for link in links_of(page):
        file, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / file).resolve() if file else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken


def test_the_index_lists_every_page():
    listed = {
        f"docs/{link.partition('#')[0]}" for page in ("README.md", "methods.md") for link in links_of(f"docs/{page}")
    }
    assert set(PAGES) - listed == {"README.md", "docs/README.md"}
