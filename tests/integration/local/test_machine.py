"""What people type first in a new machine, in a sandbox with the host's tools."""

import io
import json
import os
import zipfile

import pytest

from tests.harness.files import Files
from tests.harness.needs import needs_curl
from tests.integration.local.conftest import capabilities_of

OWN_HOSTS = {"mode": "NETWORK_MODE_ALLOWLIST", "allowed_hosts": ["example.invalid"]}
# For programs that take seconds to start, and that differ only in whether /etc is a skeleton.
one_of_each_layout = pytest.mark.parametrize(
    "user", ["root", "ordinary-bubblewrap"] if os.geteuid() == 0 else ["ordinary"], indirect=True
)


def require(box, *programs):
    for program in programs:
        if box.exec(f"command -v {program}").result.exit_code:
            pytest.skip(f"{program} is not among the host's tools")


def archive(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as zipped:
        for name, text in files.items():
            zipped.writestr(name, text)
    return buffer.getvalue()


WHEEL_NAME = "greet-1-py3-none-any.whl"
WHEEL = archive(
    {
        "greet.py": "def main(): print('hello')",
        "greet-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: greet\nVersion: 1\n",
        "greet-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greet-1.dist-info/entry_points.txt": "[console_scripts]\ngreet = greet:main\n",
        "greet-1.dist-info/RECORD": "",
    }
)


def write_npm_package(box):
    files = Files(box)
    files.write("tool/package.json", json.dumps({"name": "tool", "version": "1.0.0", "bin": "a.js"}).encode())
    files.write("tool/a.js", b"#!/usr/bin/env node\nconsole.log('hello')")


def test_python_and_pip_are_commands_and_need_no_virtual_environment(create):
    box = create()
    Files(box).write(WHEEL_NAME, WHEEL)

    done = box.exec(f"pip install -q --no-index {WHEEL_NAME} && greet && python -c 'import greet; print(1)'")

    assert (done.stdout.text, done.stderr.text) == ("hello\n1\n", "")


@one_of_each_layout
def test_a_virtual_environment_wins_and_pip_works_in_one_that_lacks_it(create):
    box = create()
    Files(box).write(WHEEL_NAME, WHEEL)
    box.output("python -m venv --without-pip env && . env/bin/activate")

    box.output(f"/etc/sandkeeper/fallbacks/pip install -q --no-index {WHEEL_NAME}")

    assert box.output("type -p python greet") == "/workspace/env/bin/python\n/workspace/env/bin/greet\n"


def test_npm_installs_globally(create):
    require(box := create(), "npm")
    write_npm_package(box)

    assert box.output("npm install --global --offline --silent ./tool && tool") == "hello\n"


@one_of_each_layout
def test_a_users_own_npm_prefix_wins(create):
    require(box := create(), "npm")

    assert box.output("echo prefix=/workspace/own >~/.npmrc; npm prefix --global") == "/workspace/own\n"


@one_of_each_layout
def test_gem_installs_a_command(create):
    require(box := create(), "gem")
    script = """mkdir bin; echo 'puts "hello"' >bin/greet
    echo 'Gem::Specification.new("greet", "1") { |s|
        s.summary = "s"; s.authors = ["a"]; s.files = ["bin/greet"]; s.executables = ["greet"] }' >g.gemspec
    gem build g.gemspec >&2 && gem install --local greet-1.gem >&2 && greet"""

    assert box.output(script) == "hello\n"


def test_git_commits_and_a_users_own_name_wins(create):
    script = """git init -q repo && cd repo && git commit -q --allow-empty -m one
    git config --global user.name Ada && git commit -q --allow-empty -m two && git log --format=%an"""

    assert create().output(script) == "Ada\nsandbox\n"


def test_postgresql_starts_with_its_defaults(create):
    require(box := create(), "pg_ctlcluster")
    script = "initdb --no-sync data >&2 && pg_ctl -sw -D data -l log start && psql -Atc 'select 6*7' postgres"

    assert box.output(script) == "42\n"


@one_of_each_layout
def test_chromium_renders_a_page_and_finds_fonts(create):
    require(box := create(), "chromium", "fc-match")
    Files(box).write("page.html", b"<body><script>document.write(6 * 7 + '!')</script>")

    page = box.output("chromium --headless --no-sandbox --disable-gpu --dump-dom file:///workspace/page.html")

    assert "42!" in page
    assert box.output("fc-match sans 2>&1").count("\n") == 1


def test_the_usual_directories_and_the_processors_are_there(create):
    box = create()

    assert (
        box.output("for d in /opt /mnt /srv /var/{log,cache,run,lock}; do [ -d $d ] || echo $d; done") == ""
    )
    assert "\nCPU(s):" in box.output("lscpu")


def test_a_login_shell_keeps_the_path_and_the_specs_own_wins(create):
    box, own = create(), create(env={"PATH": "/own:/usr/bin:/bin", "GEM_HOME": "~/own"})

    assert box.output("bash -lc 'echo $PATH' 2>&1") == box.output("echo $PATH")
    assert own.output("bash -lc 'echo $PATH'").startswith("/own:")
    assert own.output('echo "$GEM_HOME"') == "~/own\n"


def test_root_does_not_run_the_default_users_programs(create, strongest_user):
    path = create().output("echo $PATH $GEM_HOME", user=strongest_user)

    assert ("/home/sandbox" in path) == (not strongest_user)


def test_runtimes_see_their_limits(create, host_server):
    can, memory = capabilities_of(host_server), 512 << 20
    if not (can.cpu_limit and can.memory_limit):
        assert create().output("echo $GOMAXPROCS") == "\n"
        return
    box = create(resources={"memory_bytes": memory, "cpus": 1})
    require(box, "java", "node")

    assert box.output("nproc") == "1\n"
    for java in box.output("readlink -f /usr/lib/jvm/*/bin/java | sort -u").split():
        said = box.output(f"{java} -XshowSettings:system -XX:+PrintFlagsFinal -version 2>&1")
        heap = next(line.split()[3] for line in said.splitlines() if " MaxHeapSize " in line)
        assert int(heap) <= memory
        assert "Effective CPU Count: 1\n" in said
    assert int(box.output("node -p 'v8.getHeapStatistics().heap_size_limit'")) <= memory


@needs_curl
def test_a_sandbox_reaches_its_own_server_by_each_of_its_names(create):
    box = create(network=OWN_HOSTS)
    box.output("python -m http.server --bind :: 8123 &>/dev/null &")
    box.output("until curl -so /dev/null 127.0.0.1:8123; do sleep .05; done", timeout=60)
    names = "localhost 0.0.0.0 127.0.0.1 127.8.9.10 '[::1]' $(hostname)"

    codes = box.output(f"for h in {names}; do curl -so /dev/null -w '%{{http_code}} ' http://$h:8123; done")

    assert codes.split() == ["200"] * 6
