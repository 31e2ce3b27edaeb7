import argparse
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandkeeper_server.errors import StartupError
from sandkeeper_server.startup import configuration
from sandkeeper_server.startup.descriptions import descriptions
from sandkeeper_server.startup.settings import settings_model


def load(*flags, **environ):
    parser = argparse.ArgumentParser()
    configuration.add_flags(parser, settings_model())
    return configuration.load(settings_model(), vars(parser.parse_args(flags)), environ)


@pytest.fixture
def config(tmp_path):
    def write(content):
        path = tmp_path / "sandkeeper.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"--config={path}"

    return write


def test_flags_beat_variables_which_beat_the_file(config):
    file = config("idle_timeout = 1\nstart_timeout = 1\nimage_timeout = 1")
    settings = load(file, "--idle-timeout=3", SANDKEEPER_IDLE_TIMEOUT="2", SANDKEEPER_START_TIMEOUT="2")
    assert (settings.idle_timeout, settings.start_timeout, settings.image_timeout) == (3, 2, 1)


@pytest.mark.parametrize("text", ["600", "600s", "10m", " 10M ", "10 min", "9m60s", "600.0", "600000ms"])
def test_durations_are_read_as_people_write_them(text):
    assert load(SANDKEEPER_IDLE_TIMEOUT=text).idle_timeout == 600


@pytest.mark.parametrize(
    "content",
    [
        'idle_timeout = "10m"\r\n\r\n# a note\r\nlog_level = "debug"\r\n',
        '\ufeffidle_timeout = 600\nlog_level = "DEBUG"',
        'Idle-Timeout = "600s"\n[log]\nlevel = "debug"',
    ],
)
def test_a_file_is_read_as_people_save_it(config, content):
    settings = load(config(content))
    assert (settings.idle_timeout, settings.log_level) == (600, "debug")


@pytest.mark.parametrize("text", ["10.0.0.0/8,::1/128", " 10.0.0.0/8, ::1/128,", '["10.0.0.0/8", "::1/128"]'])
def test_lists_are_read_from_text(text):
    networks = load(SANDKEEPER_WEBHOOK_ALLOWED_NETWORKS=text).webhook_allowed_networks
    assert [str(network) for network in networks] == ["10.0.0.0/8", "::1/128"]


@pytest.mark.parametrize(
    ("setting", "text", "value", "warning"),
    [
        ("local_disk_reserve", "2GiB", 2 << 30, ""),
        ("local_disk_reserve", " 1.5 mib ", 3 << 19, ""),
        ("local_disk_reserve", "4096", 4096, ""),
        ("local_disk_reserve", "2g", 2 * 10**9, "read as 2,000,000,000 bytes"),
        ("local_default_memory", "512 MB", 512 * 10**6, "write MiB"),
        ("local_disk_reserve", "1.024KiB", 1048, "decimal point"),
        ("idle_timeout", "1.500s", 1.5, "decimal point"),
        ("idle_timeout", "0.125s", 0.125, ""),
    ],
)
def test_an_amount_that_could_mean_another_gets_a_warning(setting, text, value, warning):
    warnings = []
    settings = configuration.load(settings_model(), {setting: text}, {}, warn=warnings.append)
    assert getattr(settings, setting) == value
    assert [warning in line for line in warnings] == ([True] if warning else [])


@pytest.mark.parametrize("number", ["1,024 ", "10,000", "1,5", "1 024", "1.024.000", "1'000", "2-3"])
@pytest.mark.parametrize(("flag", "unit"), [("--local-disk-reserve", "MiB"), ("--idle-timeout", "s")])
def test_a_number_is_never_read_in_part(flag, number, unit):
    with pytest.raises(StartupError, match=f"{flag} = .*expected"):
        load(f"{flag}={number}{unit}")


def test_a_path_may_begin_at_home(config):
    assert load(config('data_dir = "~/boxes"')).data_dir == Path.home() / "boxes"


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("idle_timout = 5", "idle_timout: unknown setting; did you mean idle_timeout"),
        ('idle_timeout = "soon"', "idle_timeout = 'soon': expected a duration"),
        ("idle_timeout = -1", "idle_timeout = -1"),
        ('listen = "50051"', "listen = '50051': expected HOST:PORT"),
        ("idle_timeout = 10m", "line 1"),
        ("idle_timeout = 1\nIDLE_TIMEOUT = 2", "IDLE_TIMEOUT is set twice"),
        ("idle_timeout = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_in_the_file_names_itself(config, content, named):
    with pytest.raises(StartupError, match=named):
        load(config(content))


def test_a_misspelt_variable_is_refused_and_a_foreign_one_is_reported():
    with pytest.raises(StartupError, match="SANDKEEPER_IDLE_TIMOUT: unknown setting"):
        load(SANDKEEPER_IDLE_TIMOUT="1")
    environ = {"SANDKEEPER_PORT": "tcp://127.0.0.1:1", "SANDKEEPER_ADDRESS": "x", "SANDKEEPER_LISTEN": ""}
    assert load(**environ) == load()
    assert configuration.ignored_variables(settings_model(), environ) == ["SANDKEEPER_PORT"]


def test_a_bad_secret_is_not_shown(config):
    with pytest.raises(StartupError, match="encryption_key") as caught:
        load(config("encryption_key = 8675309"))
    assert "8675309" not in str(caught.value)


@given(st.sampled_from(sorted(settings_model().model_fields)), st.text(st.characters(codec="utf-8")))
def test_any_text_is_accepted_or_names_its_variable(name, value):
    variable, complaint = f"SANDKEEPER_{name.upper()}", None
    try:
        configuration.load(settings_model(), {}, {variable: value})
    except StartupError as error:
        complaint = str(error)
    assert complaint is None or variable in complaint


def test_every_setting_has_help_and_one_owner():
    assert [name for name, text in descriptions(settings_model()).items() if not text] == []
    names = [name for group in settings_model().__mro__ for name in vars(group).get("__annotations__", ())]
    assert [name for name in settings_model().model_fields if names.count(name) != 1] == []
