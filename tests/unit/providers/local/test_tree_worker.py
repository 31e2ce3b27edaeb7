"""Layers that the worker merges show what the kernel's overlay showed before."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sandkeeper_server.providers import tree_worker
from sandkeeper_server.providers.tree_worker.trimming import trim

WORKER = Path(tree_worker.__file__).with_name("__main__.py")
paths = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
steps = st.one_of(
    st.builds("mkdir -p {}".format, paths),
    st.builds("rm -r {}".format, paths),
    st.builds("rm -r {0}; mkdir {0}".format, paths),
    st.builds("echo $RANDOM >> {}/file".format, paths),
    st.builds("mv -T {} {}".format, paths, paths),
    st.builds("mv -T {} {}-moved".format, paths, paths),
    st.builds("rm -r {0}; ln -s nowhere {0}".format, paths),
)
SCRIPT = r"""
mkdir -p base/{a,b}/{a,b}/{a,b} mount empty; for d in $(find base -type d); do echo $d > $d/file; done
show() {
  mount -t overlay x mount -o redirect_dir=on,lowerdir=$1
  (cd mount; find | sort; grep -r . | sort); umount mount
}
lower=base; layers=()
for changes in "$@"; do
  n=$((n + 1)); mkdir $n work$n
  mount -t overlay x mount -o redirect_dir=on,index=off,metacopy=off \
    -o lowerdir=$lower,upperdir=$n,workdir=work$n
  (cd mount; eval "$changes") 2>/dev/null; umount mount
  lower=$n:$lower; layers=($n "${layers[@]}")
done
$WORKER '' merge trusted $PWD/merged "${layers[@]}" >/dev/null
$WORKER '' flatten trusted $PWD/flat "${layers[@]}" base >/dev/null
show $lower; echo =; show merged:base; echo =; cd flat; find | sort; grep -r . | sort
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting with redirects needs root")
@settings(max_examples=25)
@given(st.lists(st.lists(steps, min_size=1, max_size=4).map("; ".join), min_size=1, max_size=4))
@example(["mv a/a b/c", "mv b d; rm d/c/file", "mv d/c/a a/e; mkdir b; mv a/b b/f"])
@example(["mv a c", "mv c d; rm -r d/a; mkdir d/a", "mv b/a d/a/x", "mv d a"])
def test_merged_layers_show_the_same_files_over_their_base(changes):
    with tempfile.TemporaryDirectory() as directory:
        done = subprocess.run(
            ["unshare", "--mount", "bash", "-c", SCRIPT, "bash", *changes],
            cwd=directory,
            env=os.environ | {"WORKER": f"{sys.executable} -P {WORKER}"},
            capture_output=True,
            text=True,
        )

    layered, merged, flat = done.stdout.split("=\n")
    assert done.stderr == ""
    assert "./file" in layered
    assert layered == merged == flat


def test_trimming_removes_a_small_tree_and_follows_no_link(tmp_path):
    outside, tree = tmp_path / "outside", tmp_path / "tree"
    (outside / "kept").mkdir(parents=True)
    (tree / "a/b").mkdir(parents=True)
    (tree / "a/b/file").write_text("text")
    (tree / "a/link").symlink_to(outside)
    (tree / "closed").mkdir(0)
    os.mkfifo(tree / "pipe")
    tree.chmod(0o555)

    assert trim(str(tree))

    assert (tree.exists(), (outside / "kept").exists()) == (False, True)
    assert trim(str(tree))


@pytest.mark.parametrize(
    "script", ["seq 500 | xargs touch", "mkdir -p $(seq -s/ 40)", "fallocate -l 40M file"]
)
def test_trimming_leaves_a_large_tree_to_a_process(tmp_path, script):
    subprocess.check_call(script, shell=True, cwd=tmp_path)

    assert not trim(str(tmp_path))
