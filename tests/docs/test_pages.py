"""The pages match the commands."""

import re

import pytest
from typer.main import get_command

import wmrt as package
from tests.docs.pages import ROOT, blocks
from wmrt.cli.app import app

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


def commands(command=None, words=()):
    """Every command, by the words that call it."""
    command = command or get_command(app)
    if not hasattr(command, "commands"):
        return {words: command}
    return {
        key: leaf
        for name, each in command.commands.items()
        for key, leaf in commands(each, (*words, name)).items()
    }


def flags(command):
    return {
        flag for param in command.params for flag in (*param.opts, *param.secondary_opts) if flag[0] == "-"
    }


@pytest.mark.parametrize("page", PAGES)
def test_a_page_names_only_commands_options_and_files_that_exist(page):
    known = commands()
    for arguments in (each for block in blocks(page) for each in block.commands("wmrt")):
        command = known.get(tuple(arguments[:1])) or known[tuple(arguments[:2])]
        assert {each.partition("=")[0] for each in arguments if re.match("--?[a-z]", each)} <= flags(command)
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text("utf-8")):
        assert ((ROOT / page).parent / target).exists(), target


def test_the_reference_pages_leave_nothing_out():
    page = (ROOT / "docs/cli.md").read_text("utf-8")
    assert [
        words
        for words in commands()
        if not re.search(rf"wmrt {words[0]}\b.*{words[-1]}|wmrt {' '.join(words)}", page)
    ] == []
    page = (ROOT / "docs/python.md").read_text("utf-8")
    assert [name for name in dir(package) if f"wmrt.{name}" not in page and name[0] != "_"] == []


@pytest.mark.parametrize("page", PAGES)
def test_a_page_with_examples_is_run(page):
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/docs/test_*.py"))
    examples = [block for block in blocks(page) if block.runs and block.language in ("sh", "python")]
    assert bool(examples) == bool(re.search(rf'run\(\s*"{page}"', tests))
