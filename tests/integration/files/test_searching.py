from sandkeeper.v1 import file_service_pb2 as pb
from tests.harness.server import fails_with


def test_names_and_lines_are_found_in_what_the_user_can_read(box, files):
    files.write("src/a.py", b"\xef\xbb\xbfneedle\r\n\r\nhay\r\nNeedle (")
    files.write("src/binary.py", b"needle\n\0")
    files.write(".git/c.py", b"needle\n")
    files.write("secret.py", b"needle\n", mode=0)
    box.output("ln -s src link; ln -s src/a.py alias.py; mkfifo pipe.py; mkdir -m 0 shut")
    assert files.search(pattern="^needle$") == [(".git/c.py", 1, "needle"), ("src/a.py", 1, "needle")]
    assert files.search(pattern="^$", path="link/a.py") == [("link/a.py", 2, "")]
    assert files.search(pattern="nEEDLE (", literal=True, ignore_case=True) == [("src/a.py", 4, "Needle (")]
    named = files.search(glob="{a,c}*.PY", ignore_case=True, exclude=[".git"])
    assert named == [("alias.py", 0, ""), ("src/a.py", 0, "")]
    assert files.search(glob="/workspace/src/*", exclude=["/workspace/*/b*"]) == [("src/a.py", 0, "")]


def test_results_are_bounded_in_number_and_length(box, files):
    box.output(
        "seq 300000 >numbers; { head -c 9000000 /dev/zero | tr '\\0' x; echo needle; echo last; } >long"
    )
    assert files.search(pattern="^299999$") == [("numbers", 299999, "299999")]
    assert files.search(pattern="needle|last") == [("long", 1, "x" * 1994 + "needle"), ("long", 2, "last")]
    for limit, truncated in ((8, True), (9, False)):
        found = files.call("SearchFiles", path="numbers", pattern="^.$", max_results=limit)
        assert (len(found.matches), found.truncated, found.timed_out) == (limit, truncated, False)


def test_a_pathological_pattern_gives_what_it_found_and_holds_up_nothing(box, files):
    files.write("text", b"aa\n" + b"a" * 100 + b"!\n")
    request = pb.SearchFilesRequest(**files.scope, pattern="^(a+)+$")
    searching = files.stub.SearchFiles.future(request, timeout=6)
    assert box.output("echo alive") == "alive\n"
    found = searching.result()
    assert ([match.line for match in found.matches], found.truncated, found.timed_out) == (["aa"], True, True)


def test_bad_searches_name_their_field_and_secrets_stay_unread(box, files):
    for field, value in [("pattern", "("), ("pattern", "a\nb"), ("glob", "{a"), ("exclude", ["[z-a]"])]:
        with fails_with("INVALID_ARGUMENT") as failure:
            files.search(**{field: value})
        assert failure.metadata["field"] == field
    with fails_with("LIMIT_EXCEEDED"):
        files.search(pattern="x" * 20_000)
    with fails_with("FILE_NOT_FOUND"):
        files.search(path="absent")
    shell = f"/proc/{box.output('echo $$').strip()}"
    assert files.search(path=shell, glob="environ", pattern="PATH") == []
    with fails_with("FILE_PERMISSION_DENIED"):
        files.search(path=f"{shell}/environ", pattern="PATH")
