import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.needs import without_host_warning
from tests.harness.server import clean_environment

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture
def follow(server_of, tmp_path):
    """Runs a page's code in order, finds its `text` blocks in the output, and returns the output.

    Python that begins with a file's name in a comment is saved as that file. Other Python blocks in a row
    are one program.
    """

    def run(page, server, *, kinds=("sh", "python"), only_first=False, replace=None, **env):
        text = (DOCS / page).read_text()
        for old, new in (replace or {}).items():
            assert old in text
            text = text.replace(old, new)
        blocks = re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)
        code = [block for block in blocks if block[0] in kinds]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = clean_environment(SANDKEEPER_ADDRESS=server.address, PATH=path, HOME=str(tmp_path), **env)
        command = ["bash", "-ec", as_shell(code[:1] if only_first else code)]
        done = subprocess.run(command, cwd=tmp_path, env=env, input="", capture_output=True, text=True)
        assert (done.returncode, without_host_warning(done.stderr, server_of("local"))) == (0, ""), (
            done.stdout
        )
        promised = [output for kind, output in blocks if kind == "text"]
        assert [each for each in promised if each not in done.stdout] == [], done.stdout
        return done.stdout

    return run


def as_shell(blocks):
    commands, program = [], ""
    for kind, code in [*blocks, ("sh", "")]:
        if kind == "sh":
            commands += [f"python -c {shlex.quote(program)}"] * bool(program) + [code]
            program = ""
        elif named := re.match(r"# (\S+\.py)\n", code):
            commands.append(f"printf %s {shlex.quote(code[named.end() :])} > {named[1]}")
        else:
            program += code
    return "\n".join(commands)
