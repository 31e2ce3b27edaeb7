"""What a build leaves, and what it refuses."""

import shutil

import pytest

from sandkeeper import errors
from tests.harness.layers import COSTLY_TARS, file, layer


def test_a_snapshot_has_the_files_and_remembers_env_user_and_workdir(any_project):
    project = any_project.write(
        """
        ENV GREETING="hello there" PATH=/srv/bin:$PATH
        RUN echo "builder:x:1234:1234::/srv:/bin/sh" >> /etc/passwd && echo $GREETING
        COPY --chown=1234 --chmod=750 tool /srv/bin/
        USER builder
        WORKDIR /srv/work
        RUN tool > made
        """,
        {"tool": "#!/bin/sh\necho $(id -u) $GREETING"},
    )
    built = project.build(labels={"a": "b"})
    assert "hello there\n" in project.log
    assert (built.env["GREETING"], built.user, built.workdir) == ("hello there", "builder", "/srv/work")
    assert "SALT" not in built.env
    assert built in project.client.list_snapshots(labels={"a": "b"})

    script = "cat made; tool; stat -c '%u:%g %a' /srv/bin/tool"
    expected = "1234 hello there\n1234 hello there\n1234:1234 750\n"
    with project.client.sandbox(snapshot_id=built.snapshot_id, env={"OWN": "x"}) as box:
        box.stop()
        assert box.exec(script).stdout == expected
        later = box.create_snapshot()
    assert (later.env, later.user, later.workdir) == (built.env, built.user, built.workdir)
    assert project.output(later, script) == expected
    assert project.output(built, "tool; pwd", env={"GREETING": "hi"}, user="root", workdir="/") == "0 hi\n/\n"


def test_stages_and_images_are_copied_from(any_project):
    project = any_project.write(
        f"""
        RUN mkdir /made && cd /made && echo one > a && ln a b && chown -R 7:8 . && chmod 4711 a
        FROM {any_project.image} AS unused
        RUN false
        FROM {any_project.image}
        COPY --from=0 /made /got
        COPY --from={any_project.image} /etc/passw? /got/
        """
    )
    listing = project.output(project.build(), "cd /got; stat -c '%n %u:%g %a %h' *; ls /made 2>&1 | wc -l")
    assert listing == "a 7:8 4711 2\nb 7:8 4711 2\npasswd 0:0 644 1\n1\n"


def test_a_failure_has_its_line_and_the_end_of_its_output(any_project):
    project = any_project.write("RUN true\nRUN seq 50000; printf 'last \\033[2Jwords' >&2; exit 3")
    with pytest.raises(
        errors.BuildFailedError, match=r"line 4: `RUN seq 50000.*exited with code 3"
    ) as failure:
        project.build()
    assert failure.value.message.endswith("49999\n50000\nlast \\x1b[2Jwords")
    assert (failure.value.line, failure.value.metadata["exit_code"]) == (4, "3")
    assert "".join(f"{number}\n" for number in range(1, 50001)) in project.log


@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        ('RUN ["no-such-program"]', "'no-such-program': not found"),
        ("USER ghost\nRUN true", "no user 'ghost'"),
        ("COPY --chown=ghost Dockerfile /", "no user 'ghost'"),
        ("COPY Dockerfile /etc/passwd/", "Not a directory"),
        ("WORKDIR /etc/passwd/x", "Not a directory"),
        ("RUN mkdir /Dockerfile\nCOPY . /", "cannot replace the directory"),
        ("FROM IMAGE\nCOPY --from=0 /missing /", "'/missing' does not exist"),
        ("RUN kill -9 $$", "signal 9"),
    ],
)
def test_a_step_that_cannot_be_done_says_why(project, steps, problem):
    with pytest.raises(errors.BuildFailedError, match=problem) as failure:
        project.write(steps.replace("IMAGE", project.image)).build()
    assert failure.value.line == 3 + steps.count("\n")


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("STOPSIGNAL_X 9", errors.InvalidArgumentError),
        ("COPY missing /", errors.InvalidArgumentError),
        ("COPY ignored /", errors.InvalidArgumentError),
        ("COPY ../../../../../etc/passwd /", errors.InvalidArgumentError),
        ("COPY escape/passwd /", errors.InvalidArgumentError),
        ("COPY circle /", errors.InvalidArgumentError),
        ("FROM REGISTRY/no-such-image", errors.ImageNotFoundError),
    ],
)
def test_what_can_be_known_beforehand_is_refused_before_any_step(project, step, error):
    files = {".dockerignore": "ignored", "ignored": "x", "escape": ("->", "/etc"), "circle": ("->", "circle")}
    step = step.replace("REGISTRY", project.image.partition("/")[0])
    with pytest.raises(error, match="line 4"):
        project.write(
            f"RUN true\n{step}\nCOPY --from=0 / /x" if "FROM" in step else f"RUN true\n{step}", files
        ).build()
    assert project.steps_run == []


def test_variables_that_no_program_could_start_with_are_refused(project):
    with pytest.raises(errors.LimitExceededError, match="131,071 bytes"):
        project.write("RUN true\nENV A=x\n" + "ENV A=$A$A\n" * 17).build()
    assert project.steps_run == []


def test_forks_and_restores_keep_what_the_build_set(project):
    built = project.write("ENV SET=yes\nUSER app\nWORKDIR /home/app").build()
    script, expected = "echo $SET $(whoami) $PWD", "yes app /home/app\n"
    with project.client.sandbox(snapshot_id=built.snapshot_id) as box:
        [fork] = box.fork()
        assert fork.exec(script).stdout == expected
        fork.destroy()
    with project.client.sandbox(image=project.image, provider="local") as box:
        box.restore(built.snapshot_id)
        assert box.exec(script).stdout == expected


def test_nothing_of_the_proxy_or_the_guest_stays(project):
    jdk = "/usr/lib/jvm/jdk/conf"
    project.write(
        f"""
        RUN mkdir -p {jdk} && echo own=1 > {jdk}/net.properties
        RUN grep -q proxyHost {jdk}/net.properties && test -n "$https_proxy" && test ! -e /workspace
        RUN sleep 1000 & echo started
        RUN ! pgrep sleep
        FROM {project.image}
        COPY --from=0 / /root-of-the-stage
        """
    )
    built = project.build()
    assert built.env.keys() == {"PATH", "FROM_IMAGE"}
    script = (
        f"cd /root-of-the-stage; cat .{jdk}/net.properties; find . -name '*sandkeeper*' -o -name sudo -type l"
    )
    assert project.output(built, script) == "own=1\n"


def test_run_lasts_from_step_to_step_as_in_docker(project):
    first = "RUN mkdir -m 710 /run/daemon && chown app /run/daemon\n"
    project.write(first).build()
    built = project.write(first + "RUN stat -c '%U %a' /run/daemon > /seen").build()
    assert project.output(built, "cat /seen") == "app 710\n"


@pytest.mark.parametrize("any_project", ["local", "docker"], indirect=True)
def test_the_networks_files_and_shared_memory_are_each_steps_own(any_project):
    paths = "/etc/hosts /etc/hostname /etc/resolv.conf /dev/shm/file /tmp/file"
    look = f"grep -ls written {paths}; grep -cm1 localhost /etc/hosts"
    project = any_project.write(
        f"""
        RUN for path in {paths}; do echo written >> $path; done; mkdir -p /dev/shm/a/b
        RUN rm /etc/hosts; ln -sf /tmp/file /etc/resolv.conf; true
        RUN ({look}; ls /dev/shm) > /seen
        """
    )
    assert project.output(project.build(), f"cat /seen; {look}") == "/tmp/file\n1\n" * 2


def test_a_step_may_write_its_own_sudo(project):
    built = project.write("RUN true\nRUN echo 'echo own' > /usr/bin/sudo && chmod +x /usr/bin/sudo").build()
    assert project.output(built, "sudo") == "own\n"


def test_a_build_has_the_network_that_it_names(project):
    project.write('RUN echo "proxy:${https_proxy:+on}."')
    project.build(network="none")
    assert "proxy:." in project.log
    project.build()
    assert "proxy:on." in project.log


@pytest.mark.slow
def test_a_build_has_the_limits_that_it_names(project):
    with pytest.raises(errors.BuildFailedError, match=r"line 3.*its sandbox ended"):
        project.write("RUN head -c 30M /dev/zero > /large; sleep 600").build(disk_bytes="16MiB")


def test_an_id_is_taken_over_from_a_build_but_not_from_a_sandbox(project):
    name = project.directory.parent.name
    first = project.write("RUN echo first > /version").build(snapshot_id=name)
    with project.client.sandbox(snapshot_id=name) as box:
        second = project.write("RUN echo second > /version").build(snapshot_id=name)
        assert (first.snapshot_id, project.output(second, "cat /version")) == (name, "second\n")
        box.stop()
        assert box.exec("cat /version").stdout == "first\n"
        taken = box.create_snapshot()
    with pytest.raises(errors.SnapshotExistsError):
        project.write("RUN echo third").build(snapshot_id=taken.snapshot_id)
    assert project.steps_run == []
    created = project.client.events(event_types=["snapshot.created"])
    assert [event.data.snapshot_id for event in created].count(name) == 2


def test_the_dockerfile_may_lie_elsewhere_with_its_own_ignore_file(project, tmp_path):
    project.write("", {"a": "", "b": "", ".dockerignore": "a"})
    recipe = tmp_path / "recipe"
    recipe.write_bytes(
        f"\ufefffrom {project.image} as one\r\narg TO\r\ncopy ? $TO/\r\nfrom one\r\nrun false".encode()
    )
    (tmp_path / "recipe.dockerignore").write_text("b")
    built = project.build(dockerfile=recipe, target="one", build_args={"TO": "/to"})
    assert project.output(built, "ls /to") == "a\n"


def test_a_host_without_root_refuses(project_on, one_id_server):
    with pytest.raises(errors.SpecUnsupportedError, match="needs root"):
        project_on(one_id_server).write("RUN true").build()


def test_heredocs_are_run_and_copied(project):
    project.write(
        """
        ARG WHO=world
        COPY --chmod=755 <<EOF /greet
        echo hello $WHO
        EOF
        COPY <<one <<'two' Dockerfile /several/
        1 $WHO
        one
        2 $WHO
        two
        RUN <<EOF
        sh /greet > /said
        ls /several >> /said
        EOF
        RUN <<EOF
        #!/bin/bash
        echo {1..2} >> /said
        EOF
        RUN cat <<'A' >> /said && cat <<-B >> /said
        $WHO
        A
        \t$WHO
        \tB
        USER app
        RUN <<EOF
        #!/usr/bin/perl
        print "perl as $<\\n";
        EOF
        """
    )
    said = project.output(project.build(), "cat /said /several/[ot]*")
    assert said == "hello world\nDockerfile\none\ntwo\n1 2\n$WHO\nworld\n1 world\n2 $WHO\n"
    assert "perl as 1000\n" in project.log


def test_a_stage_may_begin_with_nothing(any_project):
    with open(shutil.which("busybox"), "rb") as program:
        files = {"busybox": (program.read(), 0o755)}
    steps = 'FROM scratch\nCOPY busybox /bin/\nRUN ["busybox", "mkdir", "/made"]'
    project = any_project.write(steps, files)
    if project.options["provider"] == "modal":
        with pytest.raises(errors.SpecUnsupportedError, match="line 3"):
            project.build()
    else:
        assert (
            project.output(project.build(), ["busybox", "find", "/bin", "/made"])
            == "/bin\n/bin/busybox\n/made\n"
        )


@pytest.mark.slow
def test_add_unpacks_a_sound_archive_and_refuses_one_that_would_never_end(project):
    files = {"sound.tar": layer(file("n" * 200, b"x")), "loop.tar": COSTLY_TARS["a negative size"]}
    built = project.write("ADD sound.tar /out/", files).build()
    assert project.output(built, "cat /out/n*") == "x"
    with pytest.raises(errors.SandkeeperError, match="a header of -512 bytes"):
        project.write("ADD loop.tar /out/", files).build()
