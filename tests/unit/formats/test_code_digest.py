import os
import subprocess
import sys
from functools import partial

from raydata_feed.formats.custom.code import code_digest

SCRIPT = """
def keeps(line):
    return line not in {"a", "b", "c", "d"}

def read(file):
    return (line for line in file if keeps(line))
"""


def digest_of(script):
    exec(script, names := {"__name__": "script"})
    return code_digest(names["read"])


def test_an_edit_of_a_helper_counts_and_a_comment_does_not():
    assert digest_of("# a note\n\n" + SCRIPT) == digest_of(SCRIPT) != digest_of(SCRIPT.replace('"d"', '"e"'))


def test_plain_arguments_count():
    assert digest_of("def read(file, bad=1): pass") != digest_of("def read(file, bad=2): pass")
    assert code_digest(partial(digest_of, bad=1)) != code_digest(partial(digest_of, bad=2))


def test_another_process_finds_the_same():
    script = f"{SCRIPT}\nfrom {code_digest.__module__} import code_digest\nprint(code_digest(read))"
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "7"})
    assert int(printed) == digest_of(SCRIPT)
