r"""Things that scripts do to their shell. Each case is a list of steps, run in order in one fresh session.

A step gives its script and what must come back. Its exit code is 0 and its stderr empty unless it says
otherwise; ANY is not checked. Some steps kill every process in reach, so never run them outside a sandbox.
"""

from dataclasses import KW_ONLY, dataclass
from unittest.mock import ANY


@dataclass(frozen=True)
class Step:
    script: str
    stdout: object = ""
    exit_code: object = 0
    _: KW_ONLY
    stderr: object = ""
    outcome: object = "EXITED"
    restarted: object = False
    timeout: float = 0


class Containing(str):
    __hash__ = str.__hash__

    def __eq__(self, other):
        return str(self) in other


def timing_out(script, stdout="", timeout=0.5, **expected):
    return Step(script, stdout, ANY, outcome="TIMED_OUT", timeout=timeout, **expected)


def timing_out_midway(script, stdout="", **expected):
    """The case depends on what the script does before it hangs, so a busy machine gets time for that."""
    return timing_out(script, stdout, timeout=3, **expected)


def survives(*steps):
    """The state from before `steps` is there after them, and the next command is as any other."""
    return [Step("v=1"), *steps, Step("echo $v; echo e >&2; (exit 4)", "1\n", 4, stderr="e\n")]


SLEEPERS = r"cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\0' ' ' | grep -o 'sleep 77[0-9]'"

# Faults that users of other sandbox services have reported. Every provider must pass them.
REPORTED = {
    "state persists": [
        Step("export A=1; B=2; declare -A M=([k]=v); f(){ echo $A$B${M[k]}; }; mkdir d; cd d"),
        Step('f; echo "${PWD##*/}"', "12v\nd\n"),
    ],
    "last status persists": [Step("(exit 9)", "", 9), Step("echo $?", "9\n")],
    "streams stay apart": [Step("printf out; printf err >&2; false", "out", 1, stderr="err")],
    "no final newline": [Step(r"printf 'a\n\nb'", "a\n\nb"), Step(r"printf 'c\r'", "c\r")],
    "binary output": [Step(r"printf '\377\0\1\1\1x'", b"\xff\0\1\1\1x")],
    "character split across writes": [Step(r"printf '\342\202'; sleep .2; printf '\254'", "€")],
    "here-document with no final newline": [
        Step("cat <<'E'\n$x `y`\nE", "$x `y`\n"),
        Step("echo next", "next\n"),
    ],
    "here-document never closed": [Step("cat <<E\nhi", "hi\n", stderr=ANY), Step("echo next", "next\n")],
    "syntax errors": survives(
        Step('echo "open', "", 2, stderr=Containing("unexpected EOF")),
        Step("if then", "", 2, stderr=Containing("syntax error")),
    ),
    "syntax that an earlier line enables": [
        Step("shopt -s extglob\ncase ab in +(a|b)) echo y;; esac", "y\n")
    ],
    "text is not rewritten": [
        Step("""printf '%s|' 'a != b' "c!d\"""", "a != b|c!d|"),
        Step("echo t 2>&1 | cat # note", "t\n"),
        Step("# only a comment"),
    ],
    "stdin is at its end": [Step("cat; read x; echo $?", "1\n")],
    "background job does not hold the call": [
        Step("sleep 999 & echo up", "up\n"),
        Step("kill $!; wait $!; echo $?", "143\n", stderr=ANY),
    ],
    "unknown command": [Step("no_such_cmd", "", 127, stderr=Containing("no_such_cmd: command not found"))],
    "exit codes that look like timeouts": [Step("(exit 124)", "", 124), Step("(exit 137)", "", 137)],
    "closed output is not the end": [Step("(echo a; exec >&- 2>&-; sleep .3; exit 5)", "a\n", 5)],
    "writing to /dev/stdout": [Step("echo a; echo b >/dev/stdout; echo c", "a\nb\nc\n")],
    "user's descriptors": [Step("exec 3>a 4>b 9>c"), Step("echo x >&3; cat a", "x\n")],
    "shadowed builtins and prompt variables": [
        Step("echo(){ :; }; printf(){ :; }; PATH=/none; IFS=x; PS1=; PROMPT_COMMAND="),
        Step("builtin echo ok", "ok\n"),
    ],
    "aliases expand": [Step("alias hi='echo yo'"), Step("hi", "yo\n")],
    "exit keeps the session": [
        Step("v=1; f(){ echo f$v; }; cd /tmp; echo bye; exit 7", "bye\n", 7, restarted=True),
        Step("f; pwd", "f1\n/tmp\n"),
    ],
    "strict mode ends with its command": [
        Step("v=1; set -euo pipefail; echo a; false; echo no", "a\n", 1, restarted=True),
        Step("false; echo $v$unset_name", "1\n"),
    ],
    "exec ends the command": survives(Step("exec echo last", "last\n", restarted=True)),
    "exit trap runs": survives(Step("trap 'echo bye' EXIT; exit 3", "bye\n", 3, restarted=True)),
    "redirection ends with its command": [Step("exec >log; echo hidden"), Step("cat log", "hidden\n")],
    "timeout keeps output and state": survives(timing_out_midway("printf part; sleep 99; echo no", "part")),
    "timeout of a loop of builtins": survives(timing_out("while :; do :; done; echo no")),
    "timeout kills every descendant and only those": [
        Step("sleep 771 & keep=$!"),
        timing_out("sleep 772 & (setsid sleep 772 &); (trap '' TERM INT; exec sleep 772) & wait"),
        Step(SLEEPERS, "sleep 771\n"),
    ],
    "killing everything spares the sandbox": [
        Step("echo kept >f; kill -9 -1", ANY, ANY, stderr=ANY, outcome=ANY, restarted=ANY),
        Step("cat f", "kept\n", restarted=ANY),
    ],
}

OPTIONS = {
    "errexit with a last status that is no failure": survives(Step("set -e; false && true", "", 1)),
    "errexit within a function": [
        Step("set -e; w=2; f(){ local w=3; false; echo no; }; f", "", 1, restarted=True),
        Step("echo $w", "2\n"),
    ],
    "errexit after a failed command": [Step("false", "", 1), Step("set -e; echo $?", "0\n")],
    "nounset stops at the line": survives(
        Step("set -u\necho $nope\necho no", "", ANY, stderr=Containing("unbound"), restarted=True)
    ),
    "a required variable stops the script": survives(
        Step(": ${nope:?}\necho no", "", ANY, stderr=Containing("nope"), restarted=True)
    ),
    "xtrace shows only the script": survives(Step("set -x; echo a", "a\n", stderr="+++ echo a\n")),
    "xtrace to stdout": survives(Step("BASH_XTRACEFD=1; set -x; :", "+++ :\n")),
    "verbose": survives(Step("set -v\necho a", "a\n", stderr="echo a\n")),
    "noexec": survives(Step("set -n\necho no", restarted=True)),
    "keyword": survives(Step("set -k")),
    "onecmd": survives(Step("set -t")),
    "monitor": survives(
        Step("set -m; sleep .05 & wait", stderr=ANY), timing_out("sleep 9; echo no", stderr=ANY)
    ),
    "posix": survives(
        Step("set -o posix"), Step("shopt -qo posix"), Step("trap : EXIT; exit", restarted=True)
    ),
    "restricted": survives(Step("set -r; (exit 3)", "", 3, restarted=True)),
    "history": survives(Step("set -H -o history"), Step('echo "a!b"', "a!b\n")),
    "other options stay": [
        Step("set -Cfa +B; shopt -s nullglob; umask 077; set -- x y"),
        Step("echo * {a,b} $2; exit", "* {a,b} y\n", restarted=True),
        Step("echo *; shopt -q nullglob && shopt -qo noclobber && umask", "*\n0077\n"),
    ],
    "a umask that forbids everything": survives(Step("umask 777")),
    "few descriptors": survives(Step("ulimit -n 5"), Step("ulimit -n", "5\n")),
    "too few descriptors to run anything": survives(
        Step("ulimit -n 3"), Step("echo a", "a\n", stderr=ANY, restarted=True)
    ),
    "no file may grow": [Step("w=2; ulimit -f 0"), Step("exit", restarted=True), Step("echo $w", "2\n")],
    "no more processes": [Step("ulimit -u 1; false", "", 1), Step("echo $?", "1\n")],
    "idle timeout of a login shell": survives(Step("TMOUT=0.01; PROMPT_COMMAND=exit"), Step("sleep .1")),
}

TRAPS = {
    "ERR": survives(Step("trap 'echo err' ERR; false", "err\n", 1)),
    "DEBUG": survives(Step("trap 'echo debug' DEBUG; echo a", "debug\na\n")),
    "DEBUG that skips every command": survives(
        Step("shopt -s extdebug; trap false DEBUG", exit_code=ANY, restarted=ANY)
    ),
    "RETURN": survives(Step("f(){ trap 'echo out' RETURN; }; f", "out\n"), Step("f; false", "out\n", 1)),
    "EXIT that is never reached": survives(Step("trap 'echo bye' EXIT"), Step("exit", restarted=True)),
    "EXIT keeps the command's changes": [
        Step("set -e; trap 'echo bye $?' EXIT; w=2; cd /tmp; (exit 6)", "bye 6\n", 6, restarted=True),
        Step("trap 'echo no' EXIT; trap - EXIT; w=$w$w; exit", restarted=True),
        Step("echo $w $PWD; type -t trap", "22 /tmp\nbuiltin\n"),
    ],
    **{
        f"EXIT runs to its end when errexit stops at {failure}": [
            Step(
                f"set -e; trap 'echo bye $?; echo e >&2' EXIT; {failure}",
                "bye 1\n",
                1,
                stderr="e\n",
                restarted=True,
            )
        ]
        for failure in ("false", "x=$(false)", "f(){ /bin/false; }; f", "{ false; } >/dev/null")
    },
    "EXIT however it is named": [
        Step("trap 'echo a' EXIT INT TERM; w=1; exit", "a\n", restarted=True),
        Step("trap 'echo b' 0; w+=2; exit", "b\n", restarted=True),
        Step("trap -- 'echo c' INT exit; w+=3; exit", "c\n", restarted=True),
        Step("trap 'echo no' EXIT; trap EXIT; w+=4; exit", restarted=True),
        Step("echo $w", "1234\n"),
    ],
    "EXIT in a subshell": [Step("(trap 'echo sub' EXIT; w=2); echo $w.", "sub\n.\n")],
    "EXIT set by a sourced file": survives(
        Step("""echo "trap 'echo bye' 0" >lib; . ./lib; exit 2""", "bye\n", 2, restarted=True)
    ),
    "signal traps end with the command": [
        Step("trap 'echo got' USR1; trap '' TERM; kill -USR1 $$; kill $$", "got\n"),
        Step("trap -p USR1 TERM"),
    ],
    "CHLD": survives(Step("trap 'echo child' CHLD; /bin/true", ANY), Step("/bin/true")),
    "every signal ignored": survives(
        timing_out_midway("trap '' {1..31} {34..64}; while :; do :; done", restarted=True)
    ),
}

SHADOWS = {
    "functions named as builtins": survives(
        Step(
            'for f in source . eval trap set unset declare exec command; do builtin eval "$f(){ :; }"; done'
        ),
        timing_out("sleep 9; echo no"),
    ),
    "a function named builtin": survives(
        Step("builtin(){ :; }; unset(){ :; }; w=2; (exit 3)", "", 3), Step("echo $w", "2\n")
    ),
    "aliases named as builtins and keywords": survives(
        Step("alias builtin=: source=: .=: trap=: printf=: eval=: {=: }=:")
    ),
    "aliases named as the keywords of conditions and loops": [
        Step("alias fi=find do=doctl"),
        Step("trap : EXIT; w=2; exit", restarted=True),
        Step("echo $w", "2\n"),
    ],
    "aliases removed and switched off": survives(Step("unalias -a; shopt -u expand_aliases")),
    "disabled builtins": survives(
        Step("enable -n printf . source"), Step("enable -n eval trap unset declare")
    ),
    "builtin itself disabled": survives(Step("enable -n builtin; false", "", 1)),
    "enable itself disabled": survives(Step("enable -n enable eval"), Step("echo a", "a\n", restarted=True)),
    "every variable and function unset": [
        Step("unset $(compgen -v) 2>/dev/null; unset -f $(compgen -A function); echo a", "a\n"),
        Step("exit", restarted=True),
        Step("echo ${HOME-none}", "none\n"),
    ],
    "read-only variables": [
        Step("readonly R=1 IFS PS1 PATH"),
        Step("exit", restarted=True),
        Step("R=2\necho $R", "1\n", stderr=Containing("readonly")),
    ],
    "the shell has nothing of ours": [Step("declare -F; alias; ls /proc/self/fd", "0\n1\n2\n3\n")],
}

SURROUNDINGS = {
    "high descriptors": [
        Step("exec 10>a 11>b 12>c 200>d {n}>e"),
        Step("echo x >&10; echo y >&$n; cat a e", "x\ny\n"),
    ],
    "every descriptor closed": survives(Step('for n in {0..300}; do eval "exec $n>&-"; done')),
    "stdin redirected": survives(Step("echo 'echo no' >f; exec <f"), Step("cat")),
    "output through a process substitution": [Step("exec > >(sleep .3; cat) 2>&1; echo a", "a\n")],
    "its directory deleted": survives(
        Step("mkdir gone; cd gone; rmdir ../gone"), Step("exit", restarted=True)
    ),
    "/tmp emptied": survives(Step("touch /tmp/f; rm -rf /tmp/* /tmp/.[a-z]*")),
    "working files deleted": survives(
        Step("w=2; rm -rf /run/sandkeeper/* /var/lib/sandkeeper/* 2>/dev/null; echo a; (exit 3)", "a\n", 3),
        Step("echo $w", "2\n"),
    ),
    "working files spoiled": survives(
        Step("chmod -R 0 /run/sandkeeper/*/* 2>/dev/null; chmod 0 /run/sandkeeper/* 2>/dev/null; :")
    ),
    "kill $$": [
        Step("w=2; kill $$; echo no", "", 143, outcome="SIGNALED", restarted=True),
        Step("echo $? $w", "143 2\n"),
    ],
    "kill -9 $$": survives(Step("kill -9 $$", "", 137, outcome="SIGNALED", restarted=True)),
    "kill 0": survives(Step("kill -INT 0; sleep 9", "", 130, outcome="SIGNALED", restarted=True)),
    "the shell stopped": survives(Step("kill -STOP $$; echo on", "on\n")),
    "its parent killed": survives(Step("kill -9 $PPID; kill -STOP $PPID; :", stderr=ANY)),
    "return": survives(Step("return 3; echo no", "", 3)),
    "break and continue": survives(Step("break; continue; echo a", "a\n", stderr=ANY)),
    "exit within a function": [
        Step("f(){ w=2; exit 5; }; f", "", 5, restarted=True),
        Step("echo $w", "2\n"),
    ],
    "exit leaves no local variables behind": [
        Step(
            "w=1; die(){ local -r w=2; x=3; exit 5; }; f(){ local IFS=1 y=4; die; }; f", "", 5, restarted=True
        ),
        Step("trap 'echo $w' EXIT; x+=3; f", "2\n", 5, restarted=True),
        Step("w+=1; echo $w $x $y", "11 3\n"),
    ],
    "exit with too many arguments": survives(Step("exit 1 2", "", ANY, stderr=ANY, restarted=ANY)),
    "endless recursion": survives(
        Step("ulimit -c 0 -s 512; f(){ f; }; f", "", 139, outcome="SIGNALED", restarted=True)
    ),
    "a later command hears nothing of jobs": survives(
        Step(
            """mkfifo go said; (read x <go; echo late; echo late >&2; echo >said) &
            sleep 9 & kill -9 $!; while kill -0 $!; do sleep 0; done; sleep 0""",
            stderr=ANY,
        ),
        Step("echo >go; read x <said; sleep .3"),
    ),
    "wait does not wait for the guest": [Step("wait; jobs; echo ${!-none}", "none\n")],
}

TEXT = {
    "carriage returns stay": [Step("cat <<E\r\na\r\nE\r\n", "a\r\n")],
    "control characters and backslashes": [
        Step("printf %s '\x01\x7f\\n\\' \"'\" é🙂\t", "\x01\x7f\\n\\'é🙂")
    ],
    "trailing backslash": [Step("echo a \\", ANY), Step("echo b", "b\n")],
    "only white space": [Step(" \n\t")],
    "begins with a dash": [Step("-x", "", 127, stderr=Containing("-x: command not found"))],
    "line numbers are the script's": [Step("\necho $LINENO $0", "2 bash\n")],
    "a script of 1 MiB": [Step("n=0\n" + f"((n+=1)) # é'{'x' * 49}\n" * 16384 + "echo $n", "16384\n")],
    "a line of 1 MiB": [
        Step(f"x={'a' * 2**20}; echo ${{#x}}", "1048576\n"),
        Step("exit", restarted=True),
        Step("echo ${#x}", "1048576\n"),
    ],
    "state of every kind is restored": [
        Step(
            r"""a=(1 'b c' $'d\n'); declare -A m=(['k k']='"'); declare -i i=5; declare -n r=i
            s=$'x\ndeclare -x evil=1\n\377'; export e=1; alias l="echo 'l'"; shopt -s extglob
            f(){ case $1 in +(a)) cat <<E
$1
E
            esac; }; export -f f; shopt -u extglob; mkdir $'n\n'; cd $'n\n'; exit""",
            restarted=True,
        ),
        Step(
            'i+=1; echo "${a[1]}" ${#a[2]} ${m[k k]} $r ${#s} $evil; printenv e',
            'b c 2 " 6 21\n1\n',
        ),
        Step("l; shopt -s extglob; f aa; [[ $PWD == *n? ]]", "l\naa\n"),
    ],
}

TIMEOUTS = {
    "in nested functions": survives(
        timing_out("f(){ while :; do g; (echo no); done; }; g(){ sleep 9; echo no; }; f; (echo no)")
    ),
    "in a command substitution": survives(timing_out('echo "no$(sleep 9)"')),
    "in a read": survives(timing_out("mkfifo p; read x <p; echo no")),
    "in strict mode": survives(timing_out("set -euo pipefail; trap 'echo no' ERR; sleep 9 | cat; echo no")),
    "in a program that the shell became": survives(timing_out_midway("exec sleep 9", restarted=True)),
    "of a child that ignores SIGTERM": survives(
        timing_out_midway("sh -c 'trap \"\" TERM; echo e >&2; sleep 9'; echo no", stderr="e\n")
    ),
    "of a stopped child": survives(timing_out("sh -c 'kill -STOP $$'; echo no")),
    "lets a child clean up": [
        timing_out_midway("sh -c 'trap \"echo clean; exit\" TERM; sleep 9 & wait'", "clean\n")
    ],
    "keeps the command's changes and earlier jobs": [
        Step("sleep 99 & exec 7>f"),
        timing_out_midway("w=2; sleep 98 & wait"),
        Step("echo $? $w; echo x >&7; jobs | wc -l", "143 2\n1\n"),
    ],
    "spares what an earlier job starts meanwhile": [
        Step("mkfifo go; (read x <go; sleep 771 &) &"),
        timing_out_midway("echo >go; env -i setsid -f sleep 772; (ulimit -Sx 5; sleep 773)"),
        Step(SLEEPERS, "sleep 771\n"),
    ],
}
