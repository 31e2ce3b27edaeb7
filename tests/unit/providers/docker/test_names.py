from sandkeeper_server.providers.contract import Instance
from sandkeeper_server.providers.docker.names import Names


def test_names_in_the_engine_keep_their_form():
    names, instance = Names("d" * 16), Instance("a" * 32, "b" * 32)
    golden = f"sandkeeper-{'d' * 16}-{'a' * 32}-{'b' * 32}"
    assert names.container(instance) == golden
    assert names.instance(f"/{golden}") == instance
    assert Names("e" * 16).instance(f"/{golden}") is None
    assert names.label_filter == f"sandkeeper.deployment={'d' * 16}"
    assert names.snapshot("c" * 32) == f"sandkeeper-{'d' * 16}-snapshot:{'c' * 32}"
