"""Runs the code in README.md and docs/, and checks their links and the API reference.

A page's ```python blocks are joined in order into one script, which runs in a process of its own in an empty temporary
folder. So a block may use what earlier blocks of its page made, and nothing from another page. A block on the line
after `<!-- not run: reason -->` is only compiled. A traceback's line numbers are those of the page.

The script has no `__main__` guard, so it cannot use multiprocessing's spawn. Only getting-started.md starts Ray:
write other examples in local mode, or mark them as not run. A page in docs/frameworks/ is named for the package
that it needs.
"""

import importlib.util
import re
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest
from places import ROOT

import raydata_feed as rf

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(
    r"^(?P<unrun> *<!-- not run: \S.*-->\n)?(?P<indent> *)```(?P<language>\w*).*\n(?P<code>(?:.*\n)*?) *```$",
    re.MULTILINE,
)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def python_blocks(text):
    """Each block's first line (from 0), its lines, and whether it is to be run."""
    for match in FENCE.finditer(text):
        if match["language"] == "python":
            lines = [line.removeprefix(match["indent"]) for line in match["code"].splitlines()]
            yield text.count("\n", 0, match.start("code")), lines, not match["unrun"]


def script(text, name):
    """The blocks that run, each at its own line number. Raises SyntaxError for a fault in any block."""
    joined = []
    for first, lines, runs in python_blocks(text):
        compile("\n" * first + "\n".join(lines), name, "exec")
        if runs:
            joined += [""] * (first - len(joined)) + lines
    return "\n".join(joined)


def anchors(page):
    headings = re.findall(r"^#+ +(.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_marked_blocks_are_compiled_and_the_others_joined():
    text = "```python\na = 1\n```\n<!-- not run: why -->\n```python\nb = 2\n```\n```sh\nls\n```\n```python\nc = 3\n```"
    assert {number: line for number, line in enumerate(script(text, "page").splitlines(), 1) if line} == {
        2: "a = 1",
        12: "c = 3",
    }
    with pytest.raises(SyntaxError):
        script(text.replace("b = 2", "b ="), "page")


@each([page for page in PAGES if "```python" in read(page)])
@pytest.mark.slow
def test_code_runs(page, tmp_path):
    if page.parent.name == "frameworks" and not importlib.util.find_spec(page.stem):
        pytest.skip(f"{page.stem} is not installed")
    assert len(list(python_blocks(read(page)))) == read(page).count("```python"), "a block is not fenced properly"
    path, folder = tmp_path / f"{page.name}.py", tmp_path / "work"
    path.write_text(script(read(page), page.name), encoding="utf-8")
    folder.mkdir()
    result = subprocess.run([sys.executable, path], cwd=folder, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stderr


@each([*PAGES, ROOT / "CHANGELOG.md"])
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", prose):
        parts = urlsplit(link)
        target = page.parent / unquote(parts.path) if parts.path else page
        if parts.scheme:
            continue
        if not target.exists() or (parts.fragment and target.suffix == ".md" and parts.fragment not in anchors(target)):
            broken.append(link)
    assert not broken


def test_reference_has_every_public_name():
    # A name counts where it opens a code span, so that a word in the prose or an argument cannot stand in for it.
    documented = set(re.findall(r"`(\w+)[`(]", read(ROOT / "docs" / "api.md")))
    members = {name for kind in (rf.Dataset, rf.Feed, rf.Loader) for name in dir(kind) if not name.startswith("_")}
    assert not {*rf.__all__, *members} - documented
