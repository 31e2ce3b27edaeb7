"""The same cells in a sandbox and in a real ipykernel, with the same Python and packages."""

import base64
import json
import os
import re
import struct
from contextlib import closing
from pathlib import Path

import pytest

import sandkeeper
from tests.conftest import scratch_directory
from tests.harness import jupyter
from tests.harness.server import Server

_PYENV = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
OTHER_PYTHONS = sorted(path.parent for path in _PYENV.glob("versions/[23].*/bin"))

# They run in order, in one interpreter.
PLAIN_CELLS = [
    "",
    "x = 6",
    "x * 7",
    "_ + 1",
    "None",
    "x;",
    "'é;'  # ;",
    "x; # quiet",
    "1\n2",
    "if x:\n    3",
    "  y = 1\n  y + 1",
    "z = 2\r\nz\r\n",
    "{'a': [1, 2.5, None], 'b': ('é', b'\\0')}",
    "print('a', 1); print('b', end=''); 'c'",
    "import sys; print('a', flush=True); print('b', file=sys.stderr, flush=True); print('c')",
    "print('before'); display(1, 'two'); print('after')",
    "display({'text/html': '<b>raw</b>', 'text/plain': 'raw'}, raw=True)",
    "print('before'); 1 / 0",
    "undefined",
    "class Mine(Exception): pass\nraise Mine('a', 1)",
    "assert x == 0, 'no'",
    "ran = True\ndef (",
    "'ran' in dir()",
    "__name__",
    "import asyncio\nawait asyncio.sleep(0, 'slept')",
    "async def twice(n): return 2 * n\nfor n in (1, 2):\n    print(await twice(n))",
    "task = asyncio.ensure_future(twice(4)); await asyncio.sleep(0)",
    "await task",
    "from __future__ import annotations",
    "def f(a: Unknown): return a\nf(1)",
    "import inspect; inspect.getsource(f)",
    "import pickle; pickle.loads(pickle.dumps(f))(5)",
    "import dataclasses\n@dataclasses.dataclass\nclass P:\n    a: int\nP(1)",
    """
class Rich:
    def __repr__(self): return 'rich'
    def _repr_html_(self): return '<i>rich</i>'
    def _repr_markdown_(self): return None
    def _repr_latex_(self): return '$r$', {}
    def _repr_json_(self): return {'a': [1]}
    def _repr_png_(self): return b'\\x89PNG\\r\\n\\x1a\\n\\xff'
Rich()""",
    """
class Bundled(Rich):
    def _repr_mimebundle_(self, include, exclude): return {'text/html': 'own', 'application/x+json': [1]}
display(Bundled())""",
    "!echo it\\'s {x + 1} $x",
    "!echo $x $NOT_SET.; echo 'a b' | awk '{print $2}'",
    "for n in range(2):\n    !echo {n}",
    "lines = !printf 'a\\nb\\n'\nlist(lines)",
    "!exit 3\n_exit_code",
    "text = '''\n!not a command\n'''\n!true\n(7\n% x, text)",
    "%%bash\necho one\necho two",
    "%%time\nt = x + 1\nt",
    "%time u = {x}",
    "%time u",
    "def timed(n):\n    r = %time n + x\n    return r\ntimed(1)",
    "calls = []\n%timeit -n 3 -r2 calls.append(1)\nlen(calls)",
    "%%timeit -r1 -n1 n = 'set up'\ncalls.append(n)",
    "calls[-1]",
]
LIBRARY_CELLS = [
    "%matplotlib inline\nimport matplotlib.pyplot as plt, pandas as pd",
    "frame = pd.DataFrame({'a': [1, 2], 'b': ['x', '<y>']}); frame",
    "frame.a",
    "pd.DataFrame([range(1000, 1030)])",
    "plt.plot([1, 2]);",
    "plt.plot([1]); plt.show(); print('between'); plt.figure(figsize=(2, 2)); plt.plot([2]); 'value'",
    "plt.plot([1]); plt.close()",
    "frame.plot(); 1 / 0",
    "from IPython.display import display, HTML, Markdown; display(HTML('<p>'), Markdown('*a*'))",
]


@pytest.fixture(scope="module")
def client():
    settings = jupyter.showing(*OTHER_PYTHONS)
    with (
        scratch_directory() as directory,
        closing(Server(directory, **settings)) as server,
        sandkeeper.Client(server.start().address, api_key="", ca_file="") as client,
    ):
        yield client


@pytest.fixture(scope="module")
def ipykernel(tmp_path_factory):
    with jupyter.ipykernel(tmp_path_factory.mktemp("jupyter")) as run:
        yield run


@pytest.fixture(scope="module")
def expected(ipykernel):
    return [from_jupyter(ipykernel(cell)) for cell in PLAIN_CELLS]


def comparable(outputs):
    """Neighbouring text is joined. Jupyter runs `!` on a terminal, and words syntax errors in its own way."""
    joined = []
    for kind, content in outputs:
        if kind in ("stdout", "stderr"):
            content = (joined.pop()[1] if joined and joined[-1][0] == kind else "") + content.replace(
                "\r", ""
            )
            content = re.sub(r"[\d.e+]+ [mμµn]?s\b", "TIME", content)
        elif kind == "error":
            content = content[:1] if content[0] == "SyntaxError" else content
        elif content["text/plain"].startswith("<Figure"):
            content = content | {"image/png": struct.unpack(">II", content["image/png"][16:24])}
        joined.append((kind, content))
    return joined


def from_jupyter(messages):
    outputs = []
    for kind, content in messages:
        if kind == "stream":
            outputs.append((content["name"], content["text"]))
        elif kind == "error":
            outputs.append((kind, (content["ename"], content["evalue"])))
        elif kind in ("display_data", "execute_result"):
            forms = {m: base64.b64decode(d) if m == "image/png" else d for m, d in content["data"].items()}
            outputs.append(("display" if kind == "display_data" else "value", forms))
    return comparable(outputs)


def from_sandbox(result):
    def form(mime, data):
        return data if mime == "image/png" else json.loads(data) if mime.endswith("json") else data.decode()

    def content(output):
        if output.error:
            return output.error.name, output.error.value
        return {mime: form(mime, data) for mime, data in output.data.items()} or output.text

    return comparable((output.kind, content(output)) for output in result.outputs)


def assert_alike(runner, cells, expected):
    got = [from_sandbox(runner.run_code(cell)) for cell in cells]
    differences = [each for each in zip(cells, got, expected, strict=True) if each[1] != each[2]]
    assert not differences, "\n".join(map(repr, differences))


def test_cells_give_what_ipykernel_gives(client, expected):
    kinds = {kind for outputs in expected for kind, _ in outputs}
    assert kinds == {"stdout", "stderr", "display", "value", "error"}
    with client.sandbox(env=jupyter.ENV) as box:
        assert_alike(box, PLAIN_CELLS, expected)


@pytest.mark.slow
def test_figures_and_tables_are_what_ipykernel_gives(client, ipykernel):
    with client.sandbox(env=jupyter.ENV) as box:
        # The first import may say that it builds a cache of fonts.
        box.run_code(LIBRARY_CELLS[0]).check()
        ipykernel(LIBRARY_CELLS[0])
        assert_alike(box, LIBRARY_CELLS, [from_jupyter(ipykernel(cell)) for cell in LIBRARY_CELLS])
        # Unlike in Jupyter, each of these gives its figure exactly once.
        for cell in (
            "figure = plt.figure(); plt.plot([1]); figure",
            "import matplotlib; matplotlib.use('Agg'); plt.plot([1]); plt.show()",
            "figure = plt.figure(); plt.plot([1]); figure.show()",
        ):
            result = box.run_code(cell).check()
            assert (len(result.images), result.stderr) == (1, "")
        noise = "import numpy; plt.figure(figsize=(12, 12)); plt.imshow(numpy.random.rand(999, 999, 3));"
        (image,) = box.run_code(noise).check().images
        assert len(image) > 1_000_000


@pytest.mark.slow
def test_every_python_of_the_host_gives_the_same_or_says_that_it_is_too_old(client, expected):
    is_supported = "$(command -v python || echo python3) -c 'import sys; exit(sys.version_info < (3, 8))'"
    with client.sandbox() as box:
        for prefix in ("/usr", *OTHER_PYTHONS):
            with box.session(env={"PATH": f"{prefix}/bin:/usr/bin:/bin"}) as session:
                assert session.exec(["test", "-x", f"{prefix}/bin"]).ok
                if session.exec(is_supported).ok:
                    assert_alike(session, PLAIN_CELLS, expected)
                    late = session.run_code("await asyncio.sleep(99)", timeout=1)
                    assert late.error.name == "KeyboardInterrupt"
                else:
                    assert "need 3.8 or later" in session.run_code("1").start_error
