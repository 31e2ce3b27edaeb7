"""The environment of a command under sudo: Debian's rules, plus the variables that the sandbox was given."""

from __future__ import annotations

from sandkeeper_guest.runtime.descendants import TAG_VARIABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.config import Config
    from sandkeeper_guest.runtime.users import User
    from sandkeeper_guest.sudo.messages import Options

_SECURE_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_KEPT = """COLORS COLORTERM DISPLAY DPKG_COLORS HOSTNAME KRB5CCNAME LANG LANGUAGE LINGUAS LS_COLORS PS1 PS2
    TERM TZ XAUTHORITY XAUTHORIZATION XDG_CURRENT_DESKTOP""".split()  # noqa: SIM905
# These make a shell or an interpreter load code, so even -E drops them.
_DROPPED = """BASH_ENV BASHOPTS CDPATH ENV GLOBIGNORE IFS NODE_PATH PERL5LIB PERL5OPT PERLLIB PS4 PYTHONHOME
    PYTHONINSPECT PYTHONPATH PYTHONUSERBASE RUBYLIB RUBYOPT SHELLOPTS""".split()  # noqa: SIM905


def passed_on(config: Config, target: User) -> dict[str, str]:
    """The sandbox's own variables, for another user than the default one.

    A default that points into that user's home is left out, or root's packages would be installed there. On
    PATH such directories come last, so that they hide none of the system's programs.
    """

    def is_private(value: str) -> bool:
        return config.user.uid != target.uid and f"{value}/".startswith(f"{config.user.home}/")

    given = config.environment(target)
    paths = (given["PATH"], *_SECURE_PATH, config.environment(config.user)["PATH"])
    entries = [entry for entry in ":".join(paths).split(":") if entry.startswith("/")]
    path = ":".join(sorted(dict.fromkeys(entries), key=is_private))
    shared = {name: value for name, value in given.items() if not is_private(value)}
    return shared | config.spec_env | config.live_env | {"PATH": path}


def for_command(
    options: Options, callers: dict[str, str], sandboxes: dict[str, str], caller: User, target: User
) -> dict[str, str]:
    """`callers` is the environment that sudo was run in, and `sandboxes` is from `passed_on`."""
    env = {"TERM": "unknown"} | sandboxes
    for name, value in callers.items():
        if options.preserve_env:
            passes = name in sandboxes or not (name in _DROPPED or name.startswith("BASH_FUNC_"))
        else:
            passes = name in sandboxes or name in _KEPT or name.startswith("LC_") or name == TAG_VARIABLE
        if passes:
            env[name] = value
    own = {"HOME": target.home, "SHELL": target.shell, "MAIL": f"/var/mail/{target.name}"}
    if not options.preserve_env:
        env |= own
    elif options.set_home:
        env["HOME"] = target.home
    env.setdefault("SHELL", target.shell)
    env |= {
        "PATH": sandboxes["PATH"],
        "USER": target.name,
        "LOGNAME": target.name,
        "SUDO_USER": caller.name,
        "SUDO_UID": str(caller.uid),
        "SUDO_GID": str(caller.gid),
    }
    return env | {name: callers[name] for name in options.preserved if name in callers} | options.assignments
