"""A fingerprint changes with all that a function's results can depend on, and with little else."""

import importlib
import re
import sys

import pytest

from raydata_feed.api.fingerprinting.values import Fingerprinter

# Each defines `fn`, whose results depend on what is put for @.
SCRIPTS = [
    "def fn(x): return x + @",
    "def fn(x): return [y + @ for y in x]",
    "def fn(x, y=@, *, z=0): return x + y",
    "def fn(x, *, y=@): return x + y",
    "N = @\ndef fn(x): return (lambda: x + N)()",
    "def make(n): return lambda x: x + n\nfn = make(@)",
    "def inner(x): return inner(x - 1) if x else @\ndef outer(x): return inner(x)\nfn = lambda x: outer(x)",
    "import functools\nfn = functools.partial(max, @)",
    "import functools\n@functools.cache\ndef inner(): return @\nfn = lambda x: inner()",
    "import contextlib\n@contextlib.contextmanager\ndef inner(): yield @\nfn = lambda x: inner()",
    "import numpy as np\nfn = np.vectorize(lambda x: x + @)",
    "import numpy as np\nTABLE = np.zeros(5000)\nTABLE[2500] = @\nfn = lambda x: TABLE[x]",
    "import re\nPATTERN = re.compile('a' * 300 + '@')\nfn = lambda x: PATTERN.sub('', x)",
    "import re\nfn = re.compile('@').findall",
    "WORDS = {'a', 'b', '@', ('c', 1)}\nfn = lambda x: x in WORDS",
    "import collections\nIDS = collections.defaultdict(lambda: @)\nfn = IDS.__getitem__",
    "class Base:\n n = @\nclass fn(Base):\n def __call__(self, x): return self.n",
    "class fn:\n @property\n def n(self): return @\n def __call__(self, x): return self.n",
    "class A:\n __slots__ = ['n']\n def f(self, x): return self.n\na = A()\na.n = @\nfn = a.f",
    "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass A:\n n: int\na = A(@)\nfn = lambda x: a.n",
    "import typing\nclass A(typing.NamedTuple):\n n: int\na = A(@)\nfn = lambda x: a.n",
    "import enum\nclass A(enum.Enum):\n N = @\nfn = lambda x: A.N.value",
    "import logging, threading\nlog, lock = logging.getLogger('a'), threading.Lock()\nfn = lambda x: (log, lock, @)",
    "def fn(x): return fn.n\nfn.n = @",
    "N = @\nfn = lambda x: globals()[x]",
    "import os\nos.environ['AN_OFFSET'] = '@'\nfn = lambda x: os.environ['AN_OFFSET']",
    "import own_helpers\nfn = lambda x: own_helpers.outer(x)",
    "import own_helpers\nfn = lambda x: getattr(own_helpers, x)()",
    "from own_helpers import outer as fn",
    "def fn(x):\n from own_helpers import outer\n return outer(x)",
]


@pytest.fixture
def fingerprint(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("AN_OFFSET", "")
    monkeypatch.setattr("raydata_feed.api.fingerprinting.packages.site.getsitepackages", list)

    def take(script, value, before=""):
        (tmp_path / "own_helpers.py").write_text(
            f"{before}N = {value}\ndef inner(): return N\nouter = lambda x: inner()"
        )
        (tmp_path / "own_script.py").write_text(before + re.sub(r"@(?![a-z])", str(value), script))
        importlib.invalidate_caches()
        found = Fingerprinter(follows_code=True)
        try:
            found.add(importlib.import_module("own_script").fn)
        finally:
            sys.modules.pop("own_helpers", None)
            sys.modules.pop("own_script", None)
        return found.finished().digest

    return take


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_follows_what_a_function_refers_to(fingerprint, script):
    assert fingerprint(script, 1) == fingerprint(script, 1, before="# a comment\n\n") != fingerprint(script, 2)


def test_what_a_function_does_not_use_is_left_out(fingerprint):
    script = "import os\nRATE = @\ndef train(): return RATE\nfn = lambda x: os.path.basename(x)"
    assert fingerprint(script, 1) == fingerprint(script, 2)


def test_a_package_counts_by_its_record(fingerprint, tmp_path, monkeypatch):
    info = tmp_path / "site-packages" / "stemmer-1.0.dist-info"
    info.mkdir(parents=True)
    (info.parent / "stemmer.py").write_text("def stem(x): return x")
    monkeypatch.syspath_prepend(info.parent)
    found = []
    for record in "aab":
        (info / "RECORD").write_text(f"stemmer.py,sha256={record},21")
        found.append(fingerprint("def fn(x):\n import stemmer\n return stemmer.stem(x)", 0))
    assert found[0] == found[1] != found[2]


@pytest.mark.slow
def test_tokenizers_and_models(fingerprint):
    for name in ("transformers", "tiktoken", "torch"):
        pytest.importorskip(name)
    words = "import tokenizers\nt = tokenizers.Tokenizer(tokenizers.models.WordLevel({'a': 0, 'b': 3, '@': 1}, 'a'))\n"
    for script in [
        words + "fn = lambda x: t.encode(x).ids",
        words + "fn = t.encode",
        words + "import transformers\nfn = transformers.PreTrainedTokenizerFast(tokenizer_object=t)",
        "import tiktoken\nfn = tiktoken.Encoding('', pat_str='.', mergeable_ranks={b'@': 0}, special_tokens={}).encode",
        "import torch\ntorch.manual_seed(@)\nfn = torch.nn.Linear(2, 2).bfloat16()",
    ]:
        assert fingerprint(script, 1) == fingerprint(script, 1) != fingerprint(script, 2), script
