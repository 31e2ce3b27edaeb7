package sandkeeper

import (
	"bytes"
	"cmp"
	"io"

	pb "sandkeeper/sandkeeperv1"
)

const (
	defaultMaxOutputBytes = 64 << 20
	maxRuns               = 1_000_000
)

// capture passes each output to its writer. Of one that has no writer it keeps the end, so that a runaway
// command cannot fill the caller's memory.
type capture struct {
	stdout, stderr capturedStream
	limit          int
	truncated      bool
	runs           []int
}

type capturedStream struct {
	writer io.Writer
	kept   bytes.Buffer
}

func newCapture(stdout, stderr io.Writer, limit int) (*capture, error) {
	if limit < 0 {
		return nil, invalid("MaxOutputBytes must not be negative, and is %d", limit)
	}
	return &capture{
		stdout: capturedStream{writer: stdout},
		stderr: capturedStream{writer: stderr},
		limit:  cmp.Or(limit, defaultMaxOutputBytes),
	}, nil
}

func (c *capture) add(chunk *pb.OutputChunk) error {
	stream := &c.stdout
	if chunk.GetStream() == pb.OutputStream_OUTPUT_STREAM_STDERR {
		stream = &c.stderr
	}
	if stream.writer != nil {
		_, err := stream.writer.Write(chunk.GetData())
		return err
	}
	stream.kept.Write(chunk.GetData())
	if excess := stream.kept.Len() - c.limit; excess > 0 {
		stream.kept.Next(excess)
		c.truncated = true
	}
	run := signedRun(chunk.GetStream(), len(chunk.GetData()))
	if last := len(c.runs) - 1; last >= 0 && (c.runs[last] < 0) == (run < 0) {
		c.runs[last] += run
	} else {
		c.runs = append(c.runs[max(len(c.runs)+1-maxRuns, 0):], run)
	}
	return nil
}

func (c *capture) result(commandID string, end *pb.CommandResult) *ExecResult {
	return &ExecResult{
		CommandResult: commandResult(end),
		CommandID:     commandID,
		Stdout:        c.stdout.kept.String(),
		Stderr:        c.stderr.kept.String(),
		Truncated:     c.truncated,
		runs:          c.runs,
	}
}

func signedRun(stream pb.OutputStream, size int) int {
	if stream == pb.OutputStream_OUTPUT_STREAM_STDERR {
		return -size
	}
	return size
}

// capturedResponse is the answer to Exec or RunOnce, for which the sandbox has captured the output.
type capturedResponse interface {
	GetCommandId() string
	GetResult() *pb.CommandResult
	GetStdout() *pb.CapturedOutput
	GetStderr() *pb.CapturedOutput
	GetOrder() []*pb.OutputRun
}

func capturedResult(response capturedResponse) *ExecResult {
	stdout, stderr := response.GetStdout(), response.GetStderr()
	return &ExecResult{
		CommandResult: commandResult(response.GetResult()),
		CommandID:     response.GetCommandId(),
		Stdout:        cmp.Or(string(stdout.GetData()), stdout.GetText()),
		Stderr:        cmp.Or(string(stderr.GetData()), stderr.GetText()),
		Truncated:     stdout.GetTruncated() || stderr.GetTruncated(),
		runs: mapped(response.GetOrder(), func(run *pb.OutputRun) int {
			return signedRun(run.GetStream(), int(run.GetSizeBytes()))
		}),
	}
}
