r"""The bash code that makes an ordinary, non-interactive shell run scripts on demand.

Bash reads its own script from a pipe that the guest writes to, and has a directory of working files:

    bash          the user's script, wrapped in `eval`; rewritten for each command
    finish        runs after each command: reports its status, resets the shell, and dumps the state
    save          runs if the script ends the shell: reports a last dump
    in, out, err  the command's FIFOs
    report        the FIFO on which the shell answers, in fields that end with NUL

For each command the guest sends one line, `_GO`, which sources `bash` and then `finish`. A script can change
nearly anything in its shell, so the code here follows some rules:

- Builtins are called as `\builtin NAME`, which no alias or function overrides. The templates write `~NAME`.
  Keywords such as `if` have no such form, so the code uses `&&` and `||`.
- STATUS, GO, RESTORE, WRAPPED, SCRIPT and LOCAL stand for prefixed names that a script will not use. The
  variable STATUS is unset while a command runs, and set at all other times.
- Between commands descriptors 0 to 2 are closed. So bash has none to save in descriptors that a script may
  want, and a trace or a trap that is still on has nowhere to write.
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
NOT_RUN, BAD_ENV, BAD_DIRECTORY = b"not_run", b"bad_env", b"bad_directory"


def _bash(*parts: bytes, separator: bytes = b" ") -> bytes:
    """Joins the parts of a template, and spells out `~` and the guest's own names."""
    template = separator.join(parts)
    for word in (b"STATUS", b"WRAPPED", b"RESTORE", b"SCRIPT", b"LOCAL", b"GO"):
        template = template.replace(word, OWN_PREFIX.encode() + word.lower())
    return template.replace(b"~", b"\\builtin ")


# Starting a shell: close the descriptors, restore the state from descriptor 4, and report as after a command.
_BOOT = _bash(rb"exec 3<&- <&- >&- 2>&-; BASH_ARGV0=bash; STATUS=0; . /dev/fd/4; ~. %b/finish")

# Running a command. The redirections belong to a group on this line. In a sourced file, or on a simple
# command, bash would undo them before it runs an EXIT trap, whose output would be lost.
_GO = _bash(
    rb"{ ~. %(directory)b/bash;} <%(stdin)b >|%(directory)b/out 2>|%(directory)b/err &&",
    rb"~:;STATUS=${STATUS-$?};~trap - DEBUG;~. %(directory)b/finish",
)
# Bash reads a pipe a byte at a time, so the usual line has a short alias, which scripts never see.
_GO_BY_ALIAS = _bash(b"GO")
# These come before `_GO`. A step that can fail first sets the status that is reported if it does.
_TAG = _bash(rb"~export " + TAG_VARIABLE.encode() + b"=%d;" if TAG_VARIABLE else rb"~ulimit -Sx %d;")
_SCOPE_STEP = _bash(rb"STATUS=%b &&")
# After an abort. Otherwise bash would tell the next command about the jobs that were killed.
FORGET_JOBS = _bash(rb"~jobs >/dev/null;")

# The file `bash`. It ends by defining a function, the only command that is neither traced nor trapped.
_RUN = _bash(rb"~unalias GO; ~unset STATUS; %b ~eval -- %b && RESTORE() { :; }")
_RESTORE_STATUS = _bash(rb"RESTORE() { ~unset -f RESTORE; ~return %d; }; RESTORE;")  # Sets `$?`.
_REPORT_INPUT_OPEN = _bash(rb"~printf 'open\0' >|%b/report;")
# The end of the file would set off a RETURN trap that the script has left.
_REMOVE_RETURN_TRAP = _bash(rb"; { STATUS=$?; ~trap - RETURN; } >&- 2>&-")

_BUILTINS = b". alias cd declare eval exit printf pwd return set shopt test trap ulimit umask unalias unset"
_BUILTINS += b" export jobs"
_SIGNALS = b" ".join(b"%d" % number for number in range(1, 65) if number not in (32, 33, ABORT_SIGNAL))
_REPORT_DUMP = _bash(rb"{ ~printf '\0dump\0'; ") + PRINT_DUMP + b"; }"

_FINISH = _bash(
    # Report the status.
    rb"""~printf '%%s\0' "$STATUS" >|%(report)b || ~return""",
    # Reset the options and traps that end with a command, and put the guest's own traps back.
    rb"~enable %(builtins)b || ~exit",
    rb"~set +ekuvxtEHT +o pipefail +o history; ~unalias '{' '}' GO; "
    rb'~unset -f RESTORE "${WRAPPED-}"; ~unset WRAPPED',
    rb"~trap - %(signals)b DEBUG ERR RETURN; ~trap %(abort)b %(abort_signal)d; ~trap %(on_exit)b EXIT",
    # Report the state, and get ready for the next command.
    rb"STATUS=not_run; %(dump)b >|%(report)b",
    rb"~shopt -s expand_aliases; ~alias GO=%(go)b",
    separator=b"\n",
)

_ON_EXIT = _bash(rb"{ ~. %b/save; } >&- 2>&-")
_SAVE = _bash(
    rb'STATUS=$?; ~trap - DEBUG ERR RETURN; ~set +eux; ~unalias GO; ~unset -f RESTORE "${WRAPPED-}"',
    # `local` succeeds only in a function, where a dump would list local variables as if they were global.
    # A failure under `set -e` drops them, so a subshell fails that way and dumps from its own EXIT trap.
    rb"""~local LOCAL && (~trap %(dump_at_exit)b EXIT; ~set -e; ~eval '~test ""')""",
    rb'~local LOCAL || %(dump)b >|%(report)b; ~return "$STATUS"',
    separator=b"\n",
)

# A script's own EXIT trap would replace `_ON_EXIT`. So for a script that mentions `trap`, that name is a
# function, which sets the trap as asked, and then puts `_BEFORE_OWN_TRAP` in front of an EXIT trap.
_WRAP_TRAP = _bash(
    rb"~test -o posix || { WRAPPED=trap; trap() {",
    rb'{ ~local -; ~set +x; } 2>&-; ~trap "$@" || ~return;',
    # Bring the arguments into the form ACTION SIGNAL..., and go on only for EXIT in the shell itself.
    rb'~test "${1-}" != -- || ~shift;',
    rb"""~test $# -gt 1 || ~set -- - "$@"; ~test "$1" != - || ~set -- '' "${@:2}";""",
    rb"""~local LOCAL; ~printf -v LOCAL ' %%s ' "${@:2}";""",
    rb"[[ $BASHPID = $$ && (${LOCAL^^} = *' EXIT '* || $LOCAL = *' 0 '*) ]] || ~return 0;",
    rb'~trap -- %b"$1" EXIT; }; };',
)
# It runs in a subshell, which leaves the options and `$?` as the script's trap expects them.
_BEFORE_OWN_TRAP = _bash(rb"{ (~. %b/save) && ~:; } >&- 2>&-;")
# A script with one of these would notice that `trap` is a function, so it keeps the builtin.
_UNWRAPPABLE = (b"DEBUG", b"RETURN", b"- ERR", b"trap -p", b"trap()", b"trap ()", b"function trap")

# The trap for ABORT_SIGNAL, which does nothing between commands. A trap can return from only one function
# or file, so this sets a DEBUG trap that returns from each in turn, and removes itself at the top.
_ABORT = _bash(
    rb"{ ~test -v STATUS || { STATUS=130; ~set +eux -T; ~trap - ERR RETURN;",
    rb"~trap '~return 130 || ~trap - DEBUG' DEBUG; ~return 130; }; } >&- 2>&-",
)

# For a shell that has stopped answering, as when a script has disabled builtins or defined `builtin` as a
# function. In POSIX mode `unset` is found before any function of that name, so it can always be reached.
_REPAIR = _bash(
    rb"STATUS=${STATUS-$?}; POSIXLY_CORRECT=; \unset -f builtin enable; \unset POSIXLY_CORRECT;",
    rb"\enable builtin %b; ~shopt -u inherit_errexit; ~. %b/finish",
)
GIVE_UP = _bash(rb'~exit "$STATUS"') + b"\n"

# For a bash that runs a single script, from a copy of the session's state.
_SET_SCRIPT = _bash(rb"SCRIPT=%b")
EVALUATE_COPY = _bash(rb'~eval -- "$SCRIPT"').decode()
# `return` ends a script only in a file that is sourced. This one is read from descriptor 4.
SOURCE_COPY, SOURCED_FILE = _bash(b"~. /dev/fd/4").decode(), b"exec 4<&-; " + EVALUATE_COPY.encode()


class ShellText:
    """The code for a shell whose working files are in `directory`.

    What `boot`, `run` and `repair` return is sent down the pipe, and ends with an empty line. Once the shell
    has read that, it has done everything before it.
    """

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
        after = _REMOVE_RETURN_TRAP if may_trap_return else b""
        return _RUN % (before + _restore_status(status), quote(script)) + after

    def boot(self) -> bytes:
        """Descriptor 3 is the pipe, of which bash has made its own copy, and 4 holds `state_file`."""
        return _BOOT % self._directory + b"\n\n"

    def run(self, tag: int, env: dict[str, str], cwd: str, *, stdin: bool) -> bytes:
        """Variables go down the pipe, and not into the command's file, because some are secret."""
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


def state_file(fallback_directory: str, state: bytes) -> bytes:
    return b"\n".join([b"exec 4<&-", change_directory(fallback_directory), state])


def copy_file(state: bytes, status: int, script: bytes) -> bytes:
    """What a shell that runs one script from a copy of the state reads first, from descriptor 3."""
    return b"\n".join([b"exec 3<&-", _SET_SCRIPT % quote(script), state, _restore_status(status)])


def _restore_status(status: int) -> bytes:
    return _RESTORE_STATUS % status if status else b""
