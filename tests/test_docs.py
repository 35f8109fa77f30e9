"""Checks the manual against the code: its flags, fields, links, paths, names and examples."""

import dataclasses
import re
import subprocess
import sys
from argparse import SUPPRESS
from collections import Counter
from pathlib import Path

import pytest

from docs import vllm_options
from samebit import SamplingParams
from samebit.cli.main import COMMANDS, command_module
from samebit.cli.parser import CommandParser
from samebit.entrypoints.server.anthropic.schemas import MessagesBody
from samebit.entrypoints.server.openai.responses.schemas import ResponsesBody
from samebit.entrypoints.server.openai.schemas import ChatBody, CompletionBody
from samebit.entrypoints.server.pooling.schemas import POOLING_BODIES

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
PACKAGE = ROOT / "src" / "samebit"
SOURCE_SUFFIXES = (".py", ".h", ".cpp")
SOURCES = {
    path: path.read_text()
    for folder in ("src", "csrc", "tests", "benchmarks", "examples")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in SOURCE_SUFFIXES
}

each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))


def page(name):
    return (ROOT / "docs" / "reference" / name).read_text()


def test_the_flag_reference_lists_exactly_the_flags():
    flags = set()
    for command in map(command_module, COMMANDS):
        command.add_arguments(parser := CommandParser(add_help=False))
        flags.update(f for f, action in parser.flags.items() if action.help is not SUPPRESS)
    first_cells = "".join(re.findall(r"^\|([^|]*)\|", page("cli.md"), re.MULTILINE))
    assert set(re.findall(r"`(--[\w-]+)", first_cells)) == {f for f in flags if f.startswith("--")}


def test_the_page_of_vllms_options_is_what_make_docs_writes():
    assert vllm_options.PAGE.read_text() == vllm_options.render()


def test_every_request_field_is_documented():
    text = "".join(map(page, ("sampling.md", "http.md", "python.md", "../guides/embeddings.md")))
    fields = {*ChatBody.model_fields, *CompletionBody.model_fields}
    fields |= {*ResponsesBody.model_fields, *MessagesBody.model_fields}
    fields |= {name for body in POOLING_BODIES.values() for name in body.model_fields}
    fields |= {field.name for field in dataclasses.fields(SamplingParams)}
    assert {name for name in fields if not re.search(rf"[`.]{name}`", text)} == set()


def prose(path):
    """The page without its code blocks, where `#` starts a comment."""
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(path):
    """The anchors that GitHub gives the page's headings. It numbers repeated ones."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    slugs = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def resolves(link, origin):
    name, _, anchor = link.partition("#")
    target = origin.parent / name if name else origin
    return target.exists() and (not anchor or anchor in anchors(target))


def links(path):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(path))


def code_spans(path):
    return re.findall(r"`([^`]+)`", prose(path))


def test_a_link_needs_both_its_file_and_its_heading(tmp_path):
    (path := tmp_path / "a.md").write_text(
        "# The `f32-v1` sums\n## Up\n## Up\n```sh\n# note\n```\n"
    )
    good = ["a.md", "#the-f32-v1-sums", "a.md#up", "a.md#up-1"]
    bad = ["b.md", "#sums", "a.md#up-2", "a.md#note"]
    assert [link for link in good + bad if resolves(link, path)] == good


@each_page
def test_links_lead_to_files_and_headings(path):
    assert [link for link in links(path) if not resolves(link, path)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_pages_that_the_source_names_exist():
    named = {
        link
        for text in SOURCES.values()
        for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.(?:md|svg)(?:#[\w-]+)?", text)
    }
    assert named
    assert {link for link in named if not resolves(link, ROOT / "README.md")} == set()


@each_page
def test_source_paths_exist(path):
    """A path may start at the repository's root or at the package."""
    bases = (ROOT, PACKAGE)
    tops = tuple(f"{entry.name}/" for base in bases for entry in base.iterdir() if entry.is_dir())
    named = {
        word
        for span in code_spans(path)
        for word in re.findall(r"(?<!\S)\w[\w./-]*(?!\S)", span)
        if word.endswith(SOURCE_SUFFIXES) or word.startswith(tops)
        if not word.startswith("build/")
    }
    modules = re.findall(r"python -m\s+((?:benchmarks|tests)[\w.]+)", path.read_text())
    named |= {module.replace(".", "/") for module in modules}
    missing = {
        name
        for name in named
        if not any((base / f"{name}{end}").exists() for base in bases for end in ("", ".py"))
    }
    assert missing == set()


@pytest.mark.parametrize("name", ["architecture.md", "adding-a-model.md"])
def test_identifiers_in_the_internals_exist(name):
    known = {word for text in SOURCES.values() for word in re.findall(r"\w+", text)}
    spans = code_spans(ROOT / "docs" / "internals" / name)
    named = {word for span in spans if re.fullmatch(r"[\w.]+", span) for word in span.split(".")}
    assert named - known == set()


EXAMPLES = [
    code
    for path in PAGES
    for code in re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)
    if "from samebit import" in code
]


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
@pytest.mark.slow
def test_examples_run(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
