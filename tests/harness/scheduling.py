"""How a parallel run is divided. A batch is a file's tests, or all those that share a costly fixture.

Each process sets up its own fixtures, so a batch goes to one process. Long batches start first, so that the
run does not end with one core at work.
"""

import re
from contextlib import ExitStack

import pytest

_BATCHES = {
    "the cluster": r"^tests/(?!unit/).*kubernetes",
    "the server's image": r"/test_server_image\.py",
    "the browser": r"^tests/integration/console/",
    "Podman": r"/test_podman\.py",
    "toolchains": r"/test_toolchains\.py",
    "the Docker engine": r"^tests/(?!unit/).*(docker|gvisor)",
    "each level's server": r"^tests/integration/local/test_(isolation|limits|machine|snapshots|sudo)\.py",
    "the Modal server": r"[\[-]modal[\]-]",
    "the server with an image": r"[\[-]local_image[\]-]",
}
"""By a pattern for their tests' ids. The first that matches counts."""
_THEN = ("tests/faults/", "tests/integration/local/", "tests/integration/commands/", "tests/integration/")


_BATCH_END = pytest.StashKey[ExitStack]()


@pytest.fixture(scope="session")
def batch_end(pytestconfig):
    """An ExitStack for what only one batch uses, and is costly even while it is idle.

    In a parallel run it is closed when the batch ends, and otherwise when the run does.
    """
    with ExitStack() as pytestconfig.stash[_BATCH_END]:
        yield pytestconfig.stash[_BATCH_END]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    try:
        return (yield)
    finally:
        leaves = nextitem is not None and batch_of(nextitem.nodeid) != batch_of(item.nodeid)
        if leaves and hasattr(item.config, "workerinput") and _BATCH_END in item.config.stash:
            item.config.stash[_BATCH_END].close()


def batch_of(test_id):
    matches = (name for name, pattern in _BATCHES.items() if re.search(pattern, test_id))
    return next(matches, test_id.partition("::")[0])


def _turn_of(item):
    batch = batch_of(item.nodeid)
    return next(turn for turn, start in enumerate((*_BATCHES, *_THEN, "")) if batch.startswith(start))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadScopeScheduling  # The virtual machines of tests/hosts have no xdist.

    class BatchScheduling(LoadScopeScheduling):
        def _split_scope(self, nodeid):
            return batch_of(nodeid)

    config.option.loadscopereorder = False
    return BatchScheduling(config, log)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Within a batch they keep pytest's order, which sets each fixture up as seldom as it can."""
    yield
    if hasattr(config, "workerinput"):
        items.sort(key=_turn_of)
