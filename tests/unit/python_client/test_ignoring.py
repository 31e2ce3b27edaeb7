import re
import subprocess
from fnmatch import fnmatch

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sandkeeper.archives.ignoring import NO_RULE, Exclusions
from sandkeeper.archives.packing import walk

FILES = {"a.md", "b.py", "build", "docs/a.md", "docs/build/x", "docs/deep/keep.md", "[x]"}


@pytest.fixture
def left_out(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    def left_out(exclusions):
        taken = [path for path, _ in walk(tmp_path, exclusions)]
        assert all(path.parent in (tmp_path, *taken[:place]) for place, path in enumerate(taken))
        assert len(set(taken)) == len(taken)
        return FILES - {path.relative_to(tmp_path).as_posix() for path in taken}

    return left_out


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("*.md", {"a.md"}),
        ("**/*.md\n!docs/a.md", {"a.md", "docs/deep/keep.md"}),
        ("\ufeff# b.py\r\n\r\n  ./build/  \r\n/?.md\r\n", {"build", "a.md"}),
        ("docs\n!docs/*/keep.md", {"docs/a.md", "docs/build/x"}),
        ("!docs/a.md\ndocs/**", {"docs/a.md", "docs/build/x", "docs/deep/keep.md"}),
        ("*\n!docs\n!*.py\n**/build", {"a.md", "build", "[x]", "docs/build/x"}),
        ("[^b-z].*\n\\[x]", {"a.md", "[x]"}),
    ],
)
def test_a_dockerignore_counts_from_the_root(left_out, text, expected):
    assert left_out(Exclusions.from_dockerignore(text)) == expected


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["*.md", "!keep.md"], {"a.md", "docs/a.md"}),
        ("build", {"build", "docs/build/x"}),
        ("[!a].*", {"b.py"}),
        (["build/"], {"docs/build/x"}),
        (["/build", "docs/*.md"], {"build", "docs/a.md"}),
    ],
)
def test_an_upload_pattern_with_no_slash_matches_at_any_depth(left_out, patterns, expected):
    assert left_out(Exclusions.from_patterns(patterns)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff*.md\r\n\r\n# b.py [\r\nbuild/  \r\n",
        "*.md\n!docs\n",
        "*\n!*/\n!*.md\n",
        "docs\n!keep.md\n",
        "docs/**\n!docs/deep\n!keep.md\n",
        "docs/**.md\n/**x\n",
        "**/deep/**\n\\[x]",
    ],
)
def test_the_lines_of_a_gitignore_leave_out_what_git_does(left_out, tmp_path, tmp_path_factory, text):
    repository = tmp_path_factory.mktemp("repository")
    (repository / "ignore").write_bytes(text.encode())
    subprocess.run(["git", "init", "--quiet", repository], check=True)
    git = [
        "git",
        f"--git-dir={repository}/.git",
        "ls-files",
        "--others",
        f"--exclude-from={repository}/ignore",
    ]
    taken = subprocess.check_output(git, cwd=tmp_path, text=True).splitlines()
    for patterns in (text, text.splitlines(keepends=True)):
        assert left_out(Exclusions.from_patterns(patterns)) == FILES - set(taken)


def paths_of(alphabet):
    names = st.text(alphabet, min_size=1, max_size=6).filter(lambda name: "**" not in name)
    return st.lists(names, min_size=1, max_size=2)


@given(paths_of("ab*?"), paths_of("ab"))
@example(["*a" * 20 + "*b"], ["a" * 200])
def test_stars_match_within_one_name_however_many_there_are(globs, names):
    rule = Exclusions.from_dockerignore("/".join(globs)).deciding_rule("/".join(names), False, NO_RULE)
    assert (rule != NO_RULE) == (len(globs) == len(names) and all(map(fnmatch, names, globs)))


@pytest.mark.parametrize(
    ("pattern", "path"),
    [("*" * 78, "a" * 60), ("**a" * 20, "a" * 200), ("**/a/" * 20 + "*", "a/" * 99 + "a")],
)
def test_many_double_stars_do_not_take_for_ever(pattern, path):
    rules = Exclusions.from_dockerignore(pattern + "b")
    assert rules.deciding_rule(path, False, NO_RULE) == NO_RULE
    assert rules.deciding_rule(path + "b", False, NO_RULE) == 0


@given(st.lists(st.sampled_from(["**/a", "**a", "*b", "?", "/a"]), max_size=6), st.text("ab/", max_size=12))
@example(["**/a", "*b", "**a", "**/a"], "b/abb/a/b/a")
@example(["**/a", "*b", "**a", "**/a"], "a/ba/a")
def test_a_pattern_means_the_same_however_many_double_stars_it_has(pieces, path):
    meanings = {"**/a": "(.*/)?a", "**a": ".*a", "*b": "[^/]*b", "?": "[^/]", "/a": "/a"}
    expected = re.fullmatch("".join(map(meanings.get, pieces)), path)
    rule = Exclusions.from_dockerignore("x" + "".join(pieces)).deciding_rule("x" + path, False, NO_RULE)
    assert (rule != NO_RULE) == bool(expected)


@pytest.mark.parametrize("pattern", ["a[", "[z-a]", "!"])
def test_a_malformed_pattern_is_named(pattern):
    with pytest.raises(ValueError, match="the pattern '"):
        Exclusions.from_dockerignore(pattern)
