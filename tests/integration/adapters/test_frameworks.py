"""Runs tests/frameworks and the docs' examples in the environments that `make frameworks` installs."""

import importlib
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.harness import evaluators

pytestmark = pytest.mark.slow

CHECKS = evaluators.ROOT / "tests/frameworks"


def run_python(group, *arguments, home, **variables):
    python = evaluators.ROOT / f".venv-{group}/bin/python"
    if not python.exists():
        pytest.skip("run `make frameworks` first")
    no_tracing = {"LANGSMITH_TRACING": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    env = evaluators.environment(home, **no_tracing, **variables)
    done = subprocess.run([python, *arguments], cwd=home, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("group", "name", "options", "expected_failures"),
    [
        # With 0.6 the adapter uses deepagents' own scripts, so there is nothing to compare with them.
        pytest.param(
            "deepagents-suite", "deepagents", ["-pno:anyio", "-knot own_script"], 0, id="deepagents 0.6"
        ),
        pytest.param("frameworks", "deepagents", ["-pno:anyio"], 7, id="deepagents 0.7"),
        pytest.param("frameworks", "pydantic_ai", ["-pno:asyncio"], 0, id="Pydantic AI"),
        pytest.param("frameworks", "openai_agents", ["-pno:anyio"], 0, id="OpenAI Agents"),
    ],
)
def test_an_adapter_passes_with_no_skip(server, tmp_path, group, name, options, expected_failures):
    report = tmp_path / "report.xml"
    arguments = ["-m", "pytest", CHECKS / f"check_{name}.py", "--tb=short", f"--junit-xml={report}", *options]
    run_python(group, *arguments, home=tmp_path, SANDKEEPER_ADDRESS=server.address)
    not_passed = [each.get("type") for each in ElementTree.parse(report).iter("skipped")]
    assert not_passed == ["pytest.xfail"] * expected_failures


@pytest.mark.parametrize(
    ("page", "ending"),
    [("deepagents", "42\n"), ("pydantic-ai", '{"multiply":"42"}\n'), ("openai-agents", "Output:\n42\n")],
)
def test_the_example_that_opens_a_page_runs(tmp_path, page, ending):
    example = re.search(r"```python\n(.*?)```", (evaluators.ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    assert run_python("frameworks", "-c", example[1], home=tmp_path).endswith(ending)


@pytest.mark.parametrize(
    ("extra", "module"),
    [("deepagents", "deepagents"), ("pydantic-ai", "pydantic_ai"), ("openai-agents", "agents")],
)
def test_an_adapter_without_its_framework_names_the_extra(monkeypatch, extra, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=re.escape(f"pip install 'sandkeeper[{extra}]'")):
        importlib.import_module(f"sandkeeper.adapters.{extra.replace('-', '_')}")
