import pytest

from sandkeeper_server.providers.local.accounts import Accounts
from sandkeeper_server.providers.local.skeleton import public_archive

PASSWD = """\
postgres:x:101:104:Ask Ada:/var/lib/postgresql:/bin/bash
deploy:x:102:104::/srv/deploy:/bin/bash
ada:x:1001:1001:Ada:/home/ada:/bin/bash
+::::::
not a row
"""


def test_only_system_accounts_that_a_package_names_are_kept(tmp_path):
    (tmp_path / "passwd").write_text(PASSWD)
    (tmp_path / "group").write_text("postgres:hash:104:ada,deploy,postgres\nada:x:1001:\nfinance:x:105:ada\n")

    tables = Accounts.of({"postgres", "ada"}, tmp_path).tables()

    assert "postgres:x:101:104:postgres:/var/lib/postgresql:/bin/bash\n" in tables["passwd"]
    assert "postgres:x:104:postgres\n" in tables["group"]
    for word in ("ada", "deploy", "finance", "hash"):
        assert word not in "".join(tables.values()).lower()


@pytest.mark.parametrize(
    ("release", "machine", "expected"),
    [
        ({"ID": "debian", "VERSION_CODENAME": "trixie"}, "x86_64", "Suites: trixie-security"),
        ({"ID": "linuxmint", "UBUNTU_CODENAME": "noble"}, "x86_64", "URIs: http://archive.ubuntu.com/ubuntu"),
        (
            {"ID": "ubuntu", "UBUNTU_CODENAME": "noble"},
            "aarch64",
            "URIs: http://ports.ubuntu.com/ubuntu-ports",
        ),
    ],
)
def test_apts_sources_are_the_distributions_public_archive(release, machine, expected):
    assert expected in public_archive(release, machine).splitlines()


def test_an_unknown_distribution_gets_no_sources():
    assert public_archive({"ID": "kali", "VERSION_CODENAME": "kali-rolling"}, "x86_64") == ""
