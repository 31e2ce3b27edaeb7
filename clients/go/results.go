package sandkeeper

import (
	"fmt"
	"slices"
	"strings"
	"time"

	pb "sandkeeper/sandkeeperv1"
)

// quotedBytes is how much of a command's output goes in an error's message.
const quotedBytes = 2000

// CommandResult is how a command ended.
type CommandResult struct {
	Outcome Outcome
	// ExitCode is as a shell reports it, and never 0 unless the outcome is [OutcomeExited].
	// It is -1 if the command has none.
	ExitCode int
	// Signal is the Linux number of the signal that ended it, or 0.
	Signal int
	// StartError says why it did not start, and StartFailure is the kind of that.
	StartError   string
	StartFailure StartFailure
	// Duration does not count its time in the queue.
	Duration time.Duration
	// ShellRestarted says that the session has a new shell, with the old one's state but not its jobs.
	ShellRestarted bool
}

func commandResult(message *pb.CommandResult) CommandResult {
	result := CommandResult{
		Outcome:        message.GetOutcome(),
		ExitCode:       -1,
		Signal:         int(message.GetSignal()),
		StartError:     message.GetStartError(),
		StartFailure:   message.GetStartFailure(),
		Duration:       message.GetDuration().AsDuration(),
		ShellRestarted: message.GetShellRestarted(),
	}
	if message != nil && message.ExitCode != nil {
		result.ExitCode = int(*message.ExitCode)
	}
	return result
}

// OK says whether the exit code is 0.
func (r CommandResult) OK() bool { return r.ExitCode == 0 }

// describe completes the sentence "The command ...".
func (r CommandResult) describe() string {
	switch r.Outcome {
	case OutcomeExited:
		return fmt.Sprintf("exited with code %d", r.ExitCode)
	case OutcomeSignaled:
		return fmt.Sprintf("was ended by signal %d", r.Signal)
	case OutcomeTimedOut:
		return fmt.Sprintf("timed out after %.1f s", r.Duration.Seconds())
	case OutcomeCancelled:
		return "was cancelled"
	case OutcomeOutOfMemory:
		return "ran out of memory"
	case OutcomeLost:
		return "was lost when its sandbox crashed"
	case OutcomeFailedToStart:
		return fmt.Sprintf("did not start: %q", r.StartError)
	}
	return "ended"
}

// ExecResult is how a command ended, and what it wrote.
type ExecResult struct {
	CommandResult
	CommandID string
	// Stdout and Stderr are the exact bytes, which need not be UTF-8. One that went to a writer is empty.
	Stdout, Stderr string
	// Truncated says that the beginning of an output was dropped. Its end is here.
	Truncated bool

	// runs are the sizes of the last stretches of output, oldest first. Those of stderr are negative.
	runs []int
}

// Output is Stdout and Stderr together, in the order in which the sandbox read them. They are two pipes, so
// writes that come within a moment of each other may change places.
func (r *ExecResult) Output() string {
	stdout, stderr := r.Stdout, r.Stderr
	var pieces []string
	for _, run := range slices.Backward(r.runs) {
		rest := &stdout
		if run < 0 {
			rest, run = &stderr, -run
		}
		start := max(len(*rest)-run, 0)
		pieces, *rest = append(pieces, (*rest)[start:]), (*rest)[:start]
	}
	// What comes before the known runs has no order, and stdout goes first.
	pieces = append(pieces, stderr, stdout)
	slices.Reverse(pieces)
	return strings.Join(pieces, "")
}

// Err returns nil if the exit code is 0, and otherwise a [*CommandFailedError].
func (r *ExecResult) Err() error {
	if r.OK() {
		return nil
	}
	return &CommandFailedError{Result: r}
}

// CommandFailedError is returned by [ExecResult.Err].
type CommandFailedError struct{ Result *ExecResult }

func (e *CommandFailedError) Error() string {
	message := "sandkeeper: the command " + e.Result.describe()
	for _, output := range []string{e.Result.Stderr, e.Result.Stdout} {
		if said := quotedEnd(output); said != `""` {
			return message + ": " + said
		}
	}
	return message
}

// quotedEnd escapes what a sandbox wrote, since an error is often printed to a terminal.
func quotedEnd(text string) string {
	return fmt.Sprintf("%q", strings.TrimSpace(text[max(len(text)-quotedBytes, 0):]))
}
