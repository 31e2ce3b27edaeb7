r"""The bash that makes an ordinary, non-interactive shell run scripts on demand.

The shell's own script is a pipe from the guest. For each command the guest sends one line, which sources two
files. `bash` evaluates the command, redirected to FIFOs of its own. `finish` writes the status to the FIFO
`report`, undoes what ends with a command, and then writes a dump of the state.

- Between commands descriptors 0 to 2 are closed. Bash then has none to save, so every number is the user's,
  and traces or traps that are still on have nowhere to write.
- The redirections are on the line itself. From within a file, bash would undo them before an EXIT trap. So it
  would those of a simple command when `set -e` ends the shell, which is why they are a group's.
- Builtins are called as `\builtin NAME`, which no alias or function of that name changes. Keywords such as
  `if` and `do` have no such form, and are not used.
- Bash reads a pipe byte by byte, so the usual line is an alias, GO, which exists only between commands.
- The variable STATUS is unset exactly while a command runs.
- `eval` and `.` are followed by `&&`, so that `set -e` does not count their status as one more failure.
  Behind `builtin`, that does not switch `set -e` off within the script.
"""

from sandkeeper_guest.runtime.descendants import TAG_VARIABLE
from sandkeeper_guest.shell.quoting import change_directory, export, quote
from sandkeeper_guest.shell.shell_state import OWN_PREFIX, PRINT_DUMP

ABORT_SIGNAL = 63

# The fields of the report, besides exit codes and the sections that follow DUMP.
DUMP = b"dump"
INPUT_OPEN = b"open"
INERT = b"inert"  # Exit code 0, and no dump follows.
NOT_RUN, BAD_ENV, BAD_DIRECTORY = b"not_run", b"bad_env", b"bad_directory"


def _bash(template: bytes) -> bytes:
    r"""In a template, `~name` stands for `\builtin name`, and a few capitals for the guest's own names."""
    for word in (b"STATUS", b"WRAPPED", b"RESTORE", b"SCRIPT", b"LOCAL", b"GO"):
        template = template.replace(word, OWN_PREFIX.encode() + word.lower())
    return template.replace(b"~", b"\\builtin ").strip()


def _line(template: bytes) -> bytes:
    return _bash(template).replace(b"\n", b" ")


_BUILTINS = b". alias cd declare eval exit printf pwd return set shopt test trap ulimit umask unalias unset"
_BUILTINS += b" export jobs"
_SIGNALS = b" ".join(b"%d" % number for number in range(1, 65) if number not in (32, 33, ABORT_SIGNAL))
_REPORT_DUMP = _bash(rb"{ ~printf '\0dump\0'; ") + PRINT_DUMP + b"; }"

# A trap cannot leave a script at once, so this one sets a DEBUG trap that returns from each function and file
# in turn, and removes itself at the top. Between commands it does nothing.
_ABORT = _line(rb"""
{ ~test -v STATUS || { STATUS=130; ~set +eux -T; ~trap - ERR RETURN;
~trap '~return 130 || ~trap - DEBUG' DEBUG; ~return 130; }; } >&- 2>&-
""")

_FINISH = _bash(rb"""
~printf '%%s\0' "$STATUS" >|%(report)b || ~return
~test "$STATUS" = inert && STATUS=not_run && ~return
~enable %(builtins)b || ~exit
~set +ekuvxtEHT +o pipefail +o history; ~unalias '{' '}' GO; ~unset -f RESTORE "${WRAPPED-}"; ~unset WRAPPED
~trap - %(signals)b DEBUG ERR RETURN; ~trap %(abort)b %(abort_signal)d; ~trap %(on_exit)b EXIT
STATUS=not_run; %(dump)b >|%(report)b
~shopt -s expand_aliases; ~alias GO=%(go)b
""")

# Within a function, a dump would pass its local variables off as global. A failure under `set -e` drops them.
_SAVE = _bash(rb"""
STATUS=$?; ~trap - DEBUG ERR RETURN; ~set +eux; ~unalias GO; ~unset -f RESTORE "${WRAPPED-}"
~local LOCAL && (~trap %(dump_at_exit)b EXIT; ~set -e; ~eval '~test ""')
~local LOCAL || %(dump)b >|%(report)b; ~return "$STATUS"
""")

# A script's own EXIT trap would replace the one that saves the state, so for one command `trap` is a function
# that joins the two. The subshell leaves options and `$?` as the script's trap expects them.
_WRAP_TRAP = _line(rb"""
~test -o posix || { WRAPPED=trap; trap() {
{ ~local -; ~set +x; } 2>&-; ~trap "$@" || ~return; ~test "${1-}" != -- || ~shift;
~test $# -gt 1 || ~set -- - "$@"; ~test "$1" != - || ~set -- '' "${@:2}";
~local LOCAL; ~printf -v LOCAL ' %%s ' "${@:2}";
[[ $BASHPID = $$ && (${LOCAL^^} = *' EXIT '* || $LOCAL = *' 0 '*) ]] || ~return 0;
~trap -- %b"$1" EXIT; }; };
""")
# A function cannot stand in for `trap` where these are concerned.
_UNWRAPPABLE = (b"DEBUG", b"RETURN", b"- ERR", b"trap -p", b"trap()", b"trap ()", b"function trap")

# Defining a function is the one command that is neither traced nor trapped.
_RUN = _line(rb"~unalias GO; ~unset STATUS; %b ~eval -- %b && RESTORE() { :; }")
_RUN_INERT = _line(rb"~unset STATUS; ~eval -- %b && STATUS=inert")
# The end of the file would set off a RETURN trap that the script has left.
_DISARM = _line(rb"; { STATUS=$?; ~trap - RETURN; } >&- 2>&-")
_GO = _line(rb"""
{ ~. %(directory)b/bash;} <%(stdin)b >|%(directory)b/out 2>|%(directory)b/err &&
~:;STATUS=${STATUS-$?};~trap - DEBUG;~. %(directory)b/finish
""")
_GO_BY_ALIAS = _line(b"GO")
_TAG = _line(rb"~export " + TAG_VARIABLE.encode() + b"=%d;" if TAG_VARIABLE else rb"~ulimit -Sx %d;")
_RESTORE_STATUS = _line(rb"RESTORE() { ~unset -f RESTORE; ~return %d; }; RESTORE;")
FORGET_JOBS = _line(rb"~jobs >/dev/null;")
_REPORT_INPUT_OPEN = _line(rb"~printf 'open\0' >|%b/report;")
_SCOPE_STEP = _line(rb"STATUS=%b &&")

# In POSIX mode `unset` comes before any function of that name, so this works even if `builtin` is one.
_REPAIR = _line(rb"""
STATUS=${STATUS-$?}; POSIXLY_CORRECT=; \unset -f builtin enable; \unset POSIXLY_CORRECT;
\enable builtin %b; ~shopt -u inherit_errexit; ~. %b/finish
""")
GIVE_UP = _line(rb'~exit "$STATUS"') + b"\n"
EVALUATE_COPY = _line(rb'~eval -- "$SCRIPT"').decode()

_BOOT = _line(rb"exec 3<&- <&- >&- 2>&-; BASH_ARGV0=bash; STATUS=0; . /dev/fd/4; ~. %b/finish")
_SET_SCRIPT = _line(rb"SCRIPT=%b")
_ON_EXIT = _line(rb"{ ~. %b/save; } >&- 2>&-")
_BEFORE_OWN_TRAP = _line(rb"{ (~. %b/save) && ~:; } >&- 2>&-; ")


class ShellText:
    """The text for a shell whose working files are in `directory`. Methods with no file in their name give
    what to send to the shell; it ends in an empty line, which the shell reads when it has done the rest."""

    def __init__(self, directory: str) -> None:
        plain = directory.replace("/", "").isalnum()
        self._directory = directory.encode() if plain else quote(directory)
        self._go, self._go_with_input = (
            _GO % {b"directory": self._directory, b"stdin": stdin}
            for stdin in (b"/dev/null", self._directory + b"/in")
        )

    def fixed_files(self) -> dict[str, bytes]:
        words = {
            b"report": self._directory + b"/report",
            b"builtins": _BUILTINS,
            b"signals": _SIGNALS,
            b"abort": quote(_ABORT),
            b"abort_signal": ABORT_SIGNAL,
            b"on_exit": quote(_ON_EXIT % self._directory),
            b"dump": _REPORT_DUMP,
            b"dump_at_exit": quote(_REPORT_DUMP + b" >|%b/report" % self._directory),
            b"go": quote(self._go),
        }
        return {"finish": _FINISH % words, "save": _SAVE % words}

    def command_file(self, script: bytes, *, status: int, stdin: bool, may_trap_return: bool) -> bytes:
        before = _REPORT_INPUT_OPEN % self._directory if stdin else b""
        if b"trap " in script and not any(word in script for word in _UNWRAPPABLE):
            before += _WRAP_TRAP % quote(_BEFORE_OWN_TRAP % self._directory + b" ")
        after = _DISARM if may_trap_return else b""
        return _RUN % (before + _restore_status(status), quote(script)) + after

    def boot(self) -> bytes:
        """Descriptor 3 is the pipe, of which bash has its own copy by now, and 4 is `state_file`."""
        return _BOOT % self._directory + b"\n\n"

    def run(self, tag: int, env: dict[str, str], cwd: str, *, stdin: bool) -> bytes:
        """Variables come this way, and not in the command's file, because some are secret."""
        steps = [_TAG % tag]
        if cwd:
            steps += [_SCOPE_STEP % BAD_DIRECTORY, change_directory(cwd), b"&&"]
        for name, value in env.items():
            steps += [_SCOPE_STEP % BAD_ENV, export(name, value), b"&&"]
        if cwd or env:
            steps.append(_SCOPE_STEP % NOT_RUN)
        return b"".join([*steps, self._go_with_input if stdin else _GO_BY_ALIAS, b"\n\n"])

    def repair(self) -> bytes:
        return _REPAIR % (_BUILTINS, self._directory) + b"\n\n"


def inert_command_file(script: bytes) -> bytes:
    """For a script that cannot change the shell. If it succeeds, there is nothing to undo or to dump."""
    return _RUN_INERT % quote(script)


def state_file(fallback_directory: str, state: bytes) -> bytes:
    return b"\n".join([b"exec 4<&-", change_directory(fallback_directory), state])


def copy_file(state: bytes, status: int, script: bytes) -> bytes:
    """What a shell that runs one script from a copy of the state reads first, from descriptor 3."""
    return b"\n".join([b"exec 3<&-", _SET_SCRIPT % quote(script), state, _restore_status(status)])


def _restore_status(status: int) -> bytes:
    return _RESTORE_STATUS % status if status else b""
