"""An error names its fix as data, which Python users read as an argument and the command shows as a flag."""

import ast
import pickle
import re
import shlex
from pathlib import Path

import pytest

import raydata_feed as rf
from raydata_feed.cli import main
from raydata_feed.cli.flags import OPTIONS
from raydata_feed.cli.messages import describe
from raydata_feed.errors import DOTS, OR_SKIP, Option, portable
from raydata_feed.storage.tuning import TunedPaths, Tuning

PACKAGE = Path(rf.__file__).parent
MODULES = [path for folder in ("storage", "formats", "columns", "cli") for path in (PACKAGE / folder).rglob("*.py")]
MODULES += [PACKAGE / name for name in ("checks.py", "api/sources.py", "api/writing.py")]
MODULES.remove(PACKAGE / "cli/messages.py")  # which turns options into text
AS_TEXT = re.compile(rf"(?<![\w-])({'|'.join([*OPTIONS, 'overwrite', 'sequence_columns'])})=")


def options_as_text(code):
    """The lines that spell an option in a string, or flatten one with an f-string."""
    tree = ast.parse(code)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and node not in docstrings and AS_TEXT.search(str(node.value)):
            yield node.lineno
    for function in [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)] or [tree]:
        nodes, holders = [*tree.body, *ast.walk(function)], {"Option", "OR_SKIP", "COPY_AGAIN", "message_of"}
        for node in nodes:
            if isinstance(node, ast.Assign | ast.AugAssign) and names_in(node.value) & holders:
                holders |= names_in(node.targets[0] if isinstance(node, ast.Assign) else node.target)
        yield from (node.lineno for node in nodes if isinstance(node, ast.FormattedValue) and names_in(node) & holders)


def names_in(node):
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def test_no_message_names_an_option_as_plain_text():
    assert list(options_as_text("cause = 'pass raw=True'")) == [1]
    assert list(options_as_text("fix = 'pass ' + Option('raw', True)\ncause = f'bad; {fix}'")) == [2]
    assert [f"{path}:{line}" for path in MODULES for line in options_as_text(path.read_text())] == []


@pytest.mark.parametrize(
    ("option", "python", "words"),
    [
        (Option("skip_rows"), "skip_rows=", ["--skip-rows"]),
        (Option("header", False), "header=False", ["--no-header"]),
        (Option("quote", None), "quote=None", ["--quote", "none"]),
        (Option("delimiter", "\t"), r"delimiter='\t'", ["--delimiter", r"\t"]),
        (Option("names", [DOTS]), "names=[...]", ["--names", "A,B,..."]),
        (Option("types", {"a b": DOTS}), "types={'a b': ...}", ["--types", "a b=..."]),
        (Option("types", {"$(x),'": "str"}), """types={"$(x),'": 'str'}""", ["--types", """{"$(x),'": 'str'}"""]),
    ],
)
def test_an_option_in_both_spellings_after_crossing_processes(option, python, words):
    for error in (rf.DataError("pass " + option), rf.FeedError("pass " + option), ValueError("pass " + option)):
        assert type(str(error)) is str and str(error) == f"pass {python}"
        arrived = pickle.loads(pickle.dumps(portable(error, "A reader")))
        assert arrived.fixes == [option]
        assert shlex.split(describe(arrived).splitlines()[0].partition("pass ")[2]) == words


def test_a_feed_raises_its_fixes(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n' * 2000 + '{"a": 1.5}\n')
    with pytest.raises(rf.DataError) as caught:
        list(rf.read_jsonl(TunedPaths([tmp_path], Tuning(always_scan_bytes=0))).batch(5000))
    assert [(fix.name, fix.value) for fix in caught.value.fixes] == [("types", {"a": t}) for t in ("float64", "json")]
    assert len(list(rf.read_jsonl(tmp_path, types=caught.value.fixes[0].value).batch(5000))) == 1


def test_text_that_looks_like_an_option_stays_text():
    error = rf.DataError("the line holds raw=True; mend it" + OR_SKIP, "a header=False.csv")
    assert describe(error) == "a header=False.csv: the line holds raw=True; mend it, or pass --on-error skip"
    assert describe(error, asides=False) == "a header=False.csv: the line holds raw=True; mend it"


@pytest.mark.parametrize("command", ["head {} --on-error skip", "convert {} {}/out --on-error skip"])
def test_a_warning_about_a_skipped_record_names_flags(tmp_path, capsys, command):
    (path := tmp_path / "a.csv").write_text("a,b\n1,x\n2,x,x,x\n" + "3,x\n" * 20)
    assert main(command.format(path, tmp_path).split()) == 0
    assert "check --delimiter, --names and --skip-rows" in capsys.readouterr().err
