"""What a new shell takes over from an earlier one: directory, variables, functions, aliases and options.

A state holds only how the variables differ from the environment that the shell was given. That environment
changes with secrets, proxies and users, and a new shell gets the current one.
"""

from __future__ import annotations

from sandkeeper_guest.shell.quoting import change_directory, export, is_variable_name, quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable

# Prints the six sections of a dump. Only the separators are NUL, which bash cannot hold.
PRINT_DUMP = (
    rb"\builtin declare -p; \builtin printf '\0'; \builtin declare -f; \builtin printf '\0'; "
    rb"\builtin alias -p; \builtin printf '\0'; \builtin umask; "
    rb"""\builtin printf '\0%s %s\0' "$BASHOPTS" "$SHELLOPTS"; \builtin pwd; \builtin printf '\0'"""
)
SECTIONS = 6
OWN_PREFIX = "__sandkeeper_"

_SET_BY_BASH = frozenset(
    """_ BASH BASHOPTS BASHPID BASH_ALIASES BASH_ARGC BASH_ARGV BASH_ARGV0 BASH_CMDS BASH_COMMAND BASH_LINENO
    BASH_EXECUTION_STRING BASH_MONOSECONDS BASH_REMATCH BASH_SOURCE BASH_SUBSHELL BASH_TRAPSIG BASH_VERSINFO
    BASH_VERSION BASH_XTRACEFD COMP_WORDBREAKS DIRSTACK EPOCHREALTIME EPOCHSECONDS EUID FUNCNAME GROUPS
    HISTCMD HOSTNAME LINENO PIPESTATUS POSIXLY_CORRECT PPID PWD RANDOM SECONDS SHELLOPTS SHLVL SRANDOM UID
    """.split()  # noqa: SIM905
)
_KEPT_SET_OPTIONS = (b"allexport", b"noclobber", b"noglob", b"physical", b"posix")
# A shorter secret, such as "1", would be found in variables that have nothing to do with it.
_SHORTEST_SECRET = 6
_UNPRINTABLE_TO_NEWLINE = bytes(byte if 32 <= byte < 127 else 10 for byte in range(256))


class ShellState:
    __slots__ = ("aliases", "directory", "functions", "options", "umask", "variables")

    def __init__(self, dump: bytes = b"\0" * SECTIONS) -> None:
        """Raises ValueError unless `dump` came from PRINT_DUMP or `to_dump`."""
        listing, self.functions, self.aliases, self.umask, self.options, directory, _ = dump.split(b"\0")
        self.directory = directory.removesuffix(b"\n")
        self.variables = _commands_by_name(listing)

    def to_dump(self) -> bytes:
        listing = b"\n".join(self.variables.values())
        sections = (listing, self.functions, self.aliases, self.umask, self.options, self.directory + b"\n")
        return b"\0".join(sections) + b"\0"

    def subtract(self, environment: dict[str, str]) -> None:
        """Turn a dump's full list of variables into the differences from `environment`."""
        for name, value in environment.items():
            if not is_variable_name(name) or name in _SET_BY_BASH:
                continue
            if self.variables.setdefault(name, b"unset -v " + name.encode()) == _as_listed(name, value):
                del self.variables[name]

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.variables.pop(name, None)

    def revert(self, earlier: ShellState, names: list[str]) -> None:
        """Take back what held for one command only. The name PWD stands for the directory."""
        self.forget(names)
        self.variables |= {name: earlier.variables[name] for name in names if name in earlier.variables}
        if "PWD" in names:
            self.directory = earlier.directory

    def assignments(self, names: list[str], environment: dict[str, str]) -> bytes:
        """Commands that give these variables of a live shell the values that they have here."""
        lines = [change_directory(self.directory)] if "PWD" in names else []
        for name in filter(is_variable_name, names):
            if name == "PWD":
                continue
            if name not in self.variables and name in environment:
                lines.append(export(name, environment[name]))
            else:
                lines += [rb"\builtin unset -v " + name.encode(), self.variables.get(name, b"")]
        return b"\n".join(lines) + b"\n"

    def script(self, omit: Container[str] = ()) -> bytes:
        """Commands that bring a new shell to this state, except for its directory."""
        lines = [b"unset OLDPWD", *(line for name, line in self.variables.items() if name not in omit)]
        # Functions are parsed before aliases exist, and may use patterns whose option is off again.
        lines += [b"shopt -s extglob", self.functions, rb"\builtin shopt -u extglob"]
        lines.append(rb"\builtin eval " + quote(self.aliases))
        shopt_options, _, set_options = self.options.partition(b" ")
        last = [rb"\builtin shopt -s expand_aliases " + shopt_options.replace(b":", b" ")]
        last += [rb"\builtin set -o " + name for name in set_options.split(b":") if name in _KEPT_SET_OPTIONS]
        if self.umask:
            last.append(rb"\builtin umask " + self.umask.strip())
        return b"\n".join([*lines, b"; ".join(last), b""])

    def holds(self, secret: str) -> bool:
        return _holds(self.to_dump(), secret)

    def without(self, secrets: Iterable[str]) -> ShellState:
        """A copy that is safe to store: whatever holds one of these secrets is masked or left out."""
        state = ShellState(self.to_dump())
        for secret in filter(self.holds, secrets):
            state.variables = {
                name: line for name, line in state.variables.items() if not _holds(line, secret)
            }
            if _holds(state.directory, secret):
                state.directory = b""
            state.functions = _hidden(state.functions, secret)
            state.aliases = _hidden(state.aliases, secret)
        return state


def _commands_by_name(listing: bytes) -> dict[str, bytes]:
    commands = {}
    lines = iter(listing.split(b"\n"))
    for line in lines:
        head, _, value = line.partition(b"=")
        # Before bash 5.2, a value with newlines is listed over several lines, in double quotes.
        if value.startswith(b'"') and _flips_quoting(value):
            parts = [line]
            for part in lines:
                parts.append(part)
                if _flips_quoting(part):
                    break
            line = b"\n".join(parts)
        name = head.rpartition(b" ")[2].decode(errors="replace")
        if is_variable_name(name) and name not in _SET_BY_BASH and not name.startswith(OWN_PREFIX):
            commands[name] = line
    return commands


def _flips_quoting(line: bytes) -> bool:
    return line.replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"') % 2 == 1


def _as_listed(name: str, value: str) -> bytes:
    for special in '\\"$`':
        value = value.replace(special, "\\" + special)
    return f'declare -x {name}="{value}"'.encode(errors="surrogateescape")


def _unquoted(text: bytes) -> bytes:
    return text.translate(None, b"\\'")


def _holds(text: bytes, secret: str) -> bool:
    """Looks for the secret's longest printable stretch, which bash lists as it is but for quoting."""
    stretch = max(_unquoted(secret.encode()).translate(_UNPRINTABLE_TO_NEWLINE).split(b"\n"), key=len)
    if len(stretch) >= _SHORTEST_SECRET:
        return stretch in _unquoted(text)
    return len(secret) >= _SHORTEST_SECRET and secret.encode() in text


def _hidden(definitions: bytes, secret: str) -> bytes:
    definitions = definitions.replace(secret.encode(), b"REDACTED")
    return b"" if _holds(definitions, secret) else definitions
