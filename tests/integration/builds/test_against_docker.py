"""The same contexts, built by Docker's engine with BuildKit and by Sandkeeper, give the same results."""

import io
import json
import tarfile
from contextlib import closing

import pytest

from tests.conftest import scratch_directory
from tests.harness import docker_backend, docker_images, layers
from tests.harness.builds import LISTING, build_with_docker, write_context
from tests.harness.server import Backend, Server

pytestmark = pytest.mark.slow


def archive(compression):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=f"w:{compression}") as tar:
        for name, attributes in {
            "./top": {"type": tarfile.DIRTYPE, "mode": 0o750, "uid": 5, "gid": 6},
            "./top/set-id": {"mode": 0o4755, "uid": 7, "size": 4},
            "./top/same": {"type": tarfile.LNKTYPE, "linkname": "./top/set-id", "mode": 0o4755, "uid": 7},
            "implied/parent/link": {"type": tarfile.SYMTYPE, "linkname": "../../top"},
        }.items():
            entry = tarfile.TarInfo(name)
            for attribute, value in attributes.items():
                setattr(entry, attribute, value)
            tar.addfile(entry, io.BytesIO(b"tar\n"))
    return data.getvalue()


FILES = {
    "a.txt": "a\n",
    "b.txt": ("b\n", 0o600),
    ".hidden.txt": "hidden\n",
    "with space": "space\n",
    "tool": ("#!/bin/sh\n", 0o755),
    "dir": (None, 0o750),
    "dir/one": "1\n",
    "dir/sub": (None, 0o711),
    "dir/sub/two": ("2\n", 0o640),
    "dir/empty": None,
    "dir/link": ("->", "sub/two"),
    "dir/dangling": ("->", "/nowhere"),
    "dir/skipped.log": "",
    "dir/kept.log": "kept\n",
    "other/one": "other\n",
    "other/sub": (None, 0o700),
    "to-file": ("->", "a.txt"),
    "to-dir": ("->", "/dir/sub"),
    "plain.tar": archive(""),
    "packed.bin": archive("gz"),
    "packed.tar.xz": archive("xz"),
    "fake.tar.gz": "not an archive\n",
    ".dockerignore": "**/*.log\n!dir/kept.log\nDockerfile\n",
}
DOCKERFILES = {
    "copying": """
        COPY . /out/all
        COPY a.txt /out/renamed
        COPY a.txt b.txt /out/two/
        COPY b.txt /out/two
        COPY *.txt /out/glob/
        COPY d?r/[m-p]* nothing* /out/classes/
        COPY ["with space", "/out/with space/"]
        COPY dir /out/merged
        COPY other /out/merged
        COPY ./dir/../dir/sub/ ../../a.txt /out/dots/
        COPY to-file to-dir /out/followed/
        COPY to-dir/two /out/through
        RUN ln -s /out/two /out/shortcut && ln -s renamed /out/alias
        COPY tool /out/shortcut
        COPY b.txt /out/alias
        WORKDIR /out/relative
        COPY a.txt .
        COPY a.txt deeper/name
        """,
    "owners": """
        COPY --chown=app dir /out/name/deep
        COPY --chown=app:staff a.txt /out/both/deep/
        COPY --chown=12 a.txt /out/number
        COPY --chown=12:34 --chmod=751 dir/one dir/sub /out/name/
        USER app
        COPY a.txt /out/still-roots
        WORKDIR /out/apps/own
        RUN id > id && echo $HOME $PWD > home && umask > umask
        USER 4321:staff
        RUN id > /tmp/id && echo $HOME >> /tmp/id
        USER root
        RUN cp /tmp/id /out/ && rm -r /etc/pam.d && mkdir /etc/pam.d && rm /usr/bin/yes
        USER app:users
        """,
    "archives": """
        ADD plain.tar /out/plain
        ADD packed.bin packed.tar.xz a.txt /out/several/
        ADD fake.tar.gz /out/
        COPY plain.tar /out/copied/
        ADD dir /out/dir
        """,
    "variables": r"""
        ARG WHO=nobody UNSET
        ENV A="two words" B='$A' C=${WHO:-x}-${UNSET:-default} PATH=/out/bin:$PATH
        ENV D=$A\$ E=${A:+set} HIDDEN=env
        ARG HIDDEN=arg REPLACED=arg
        ENV REPLACED=env SEEN=$HIDDEN
        WORKDIR /out/$WHO
        WORKDIR ../up
        RUN env | grep -v '^HOSTNAME=' | sort > env
        SHELL ["/bin/bash", "-c"]
        RUN echo {1..3} $0 > shell
        RUN ["touch", "$A"]
        CMD ["false"]
        EXPOSE 80
        LABEL a=b
        """,
    "stages": """
        ENV INHERITED=yes
        COPY --chown=5:6 dir /made
        RUN ln /made/one /made/same && chmod 2755 /made/sub
        FROM IMAGE AS second
        COPY --from=0 /made /out/kept
        COPY --from=0 --chown=app made/s* /out/given/
        COPY --from=0 /made/link /out/followed
        FROM second
        COPY --from=IMAGE /etc/group /out/
        RUN echo "[$INHERITED]" > /out/inherited
        """,
}


@pytest.mark.parametrize(
    ("provider", "case"),
    [*(("local", case) for case in DOCKERFILES), ("docker", "owners"), ("docker", "stages")],
)
def test_trees_owners_modes_and_environments_are_dockers(provider, case, project_on, server_of, twin_image):
    engine, image, local_server = twin_image
    reference = image if provider == "local" else docker_backend.DEBIAN
    project = project_on(local_server if provider == "local" else server_of("docker"))

    def write(base):
        write_context(project.directory, f"FROM {base}\n" + DOCKERFILES[case].replace("IMAGE", base))

    write_context(project.directory, "", FILES)
    write(docker_backend.DEBIAN)
    theirs = build_with_docker(engine, project.directory)
    write(reference)
    ours = project.build(network="none")

    expected = engine.docker("run", "--rm", "--network=none", "--user=0", theirs, "bash", "-c", LISTING)
    listing = project.output(ours, ["bash", "-c", LISTING], user="0", max_output_bytes=2_000_000)
    assert listing.strip().split("\n") == expected.split("\n")
    [config] = [each["Config"] for each in json.loads(engine.docker("inspect", theirs))]
    env = dict(entry.split("=", 1) for entry in config["Env"])
    assert (ours.env, ours.user, ours.workdir) == (env, config["User"], config["WorkingDir"])


@pytest.fixture(scope="module")
def twin_image(backend_of, image_registry):
    """Docker's engine, the same image as it has in a registry, and a server that can pull that."""
    reference = image_registry.publish(layers.written_by(docker_images.write_debian))
    backend = Backend(image_registry.settings, image_registry.env)
    with scratch_directory() as directory, closing(Server(directory, backend)) as server:
        yield backend_of("docker").engine, reference, server.start()
