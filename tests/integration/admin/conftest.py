import argparse
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandkeeper_server.admin import commands
from sandkeeper_server.admin.arguments import declare
from sandkeeper_server.errors import StartupError
from sandkeeper_server.startup import configuration
from sandkeeper_server.startup.settings import settings_model


@pytest.fixture
def run(capsys):
    """The output of a `sandkeeper-server` command that must succeed, or its error if it must fail.

    It runs in this process, since a new one would spend most of its time on imports.
    """
    parser = argparse.ArgumentParser()
    declare(parser)

    def run(server, *words, fails=False):
        arguments = parser.parse_args([str(word) for word in words])
        settings = configuration.load(
            settings_model(), vars(arguments), server.environment(), warn=pytest.fail
        )
        capsys.readouterr()
        with ThreadPoolExecutor(1) as thread:  # The command makes an event loop.
            done = thread.submit(commands.run, arguments, settings)
        if fails:
            with pytest.raises(StartupError) as caught:
                done.result()
            return str(caught.value)
        done.result()
        return capsys.readouterr().out

    return run
