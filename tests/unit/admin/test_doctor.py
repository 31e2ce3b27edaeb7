import asyncio
import signal
from unittest import mock

import pytest

from sandkeeper_server.admin import doctor
from sandkeeper_server.startup.settings import Settings
from tests.harness.waiting import PATIENCE


def test_a_doctor_that_is_told_to_end_lets_its_provider_clean_up(tmp_path, monkeypatch):
    async def diagnose(deadline):
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)
        await asyncio.sleep(PATIENCE)

    provider = mock.AsyncMock(diagnose=diagnose)
    plugin = mock.Mock(open_provider=mock.AsyncMock(return_value=provider))
    monkeypatch.setattr(doctor, "provider_plugins", lambda: {"slow": plugin})

    with pytest.raises(SystemExit, match="143"):
        doctor.report(Settings(data_dir=tmp_path), as_json=False)

    provider.close.assert_awaited_once()
    assert not list(tmp_path.iterdir())
