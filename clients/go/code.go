package sandkeeper

import (
	"context"
	"strings"
	"time"

	pb "sandkeeper/sandkeeperv1"
)

// CodeOptions are the options of RunCode.
type CodeOptions struct {
	// Timeout interrupts the cell. It does not count time in the queue.
	Timeout time.Duration
	// OnOutput gets each output as it comes, in place of the result. If it fails, the cell is interrupted.
	OnOutput func(CodeOutput) error
	// MaxOutputBytes bounds the result's outputs. It is 2,000,000 by default and at most.
	MaxOutputBytes int
	// ID is as in [Cmd].
	ID string
}

// CodeOutputKind is what a [CodeOutput] is.
type CodeOutputKind string

// The values of [CodeOutputKind].
const (
	CodeStdout CodeOutputKind = "stdout"
	CodeStderr CodeOutputKind = "stderr"
	// CodeDisplay is a figure, or what was given to display().
	CodeDisplay CodeOutputKind = "display"
	// CodeValue is the value of the cell's last expression, unless that is None.
	CodeValue CodeOutputKind = "value"
	// CodeRaised is the exception that ended the cell.
	CodeRaised CodeOutputKind = "error"
)

// CodeOutput is one output of a cell, as in Jupyter.
type CodeOutput struct {
	Kind CodeOutputKind
	// Text is a stream's text, the text/plain form of a display or a value, or an exception's traceback.
	Text string
	// Data has the forms of a display or a value, by MIME type.
	Data map[string][]byte
	// Exception is set if Kind is [CodeRaised].
	Exception *CodeException
}

// CodeException is a Python exception: the Name of its class, its message as Value, and its Traceback.
type CodeException = pb.CodeError

// CodeResult is how a cell ended, and its outputs. One that raised has exited with code 1.
type CodeResult struct {
	CommandResult
	CommandID string
	Outputs   []CodeOutput
	// Truncated says that some output was dropped, the oldest text first.
	Truncated bool
	// InterpreterRestarted says that the interpreter ended, during this cell or since the last one, and that
	// its variables are gone.
	InterpreterRestarted bool
}

// RunCode runs a cell of Python, whose variables stay for the next. One that raises is a result, not an
// error; see [CodeResult.Err]. If ctx ends first, the cell is interrupted.
func (r runner) RunCode(ctx context.Context, code string, options *CodeOptions) (*CodeResult, error) {
	o := orDefaults(options)
	if o.OnOutput != nil {
		return r.streamCode(ctx, code, o)
	}
	request := &pb.RunCodeRequest{
		SandboxId:      r.sandboxID,
		SessionId:      r.sessionID,
		CommandId:      idOrNew(o.ID),
		Code:           code,
		Timeout:        duration(o.Timeout),
		MaxOutputBytes: int64(o.MaxOutputBytes),
	}
	response, err := callPinned(ctx, r.target, r.client.Sessions.RunCode, request, &request.IfInstanceId)
	if err != nil {
		return nil, err
	}
	return &CodeResult{
		CommandResult:        commandResult(response.GetResult()),
		CommandID:            request.CommandId,
		Outputs:              mapped(response.GetOutputs(), codeOutput),
		Truncated:            response.GetTruncated(),
		InterpreterRestarted: response.GetInterpreterRestarted(),
	}, nil
}

func (r runner) streamCode(ctx context.Context, code string, o CodeOptions) (result *CodeResult, err error) {
	request := &pb.StreamCodeRequest{
		SandboxId: r.sandboxID, SessionId: r.sessionID, CommandId: idOrNew(o.ID), Code: code, Timeout: duration(o.Timeout),
	}
	err = r.pinned(ctx, &request.IfInstanceId, func(retries *retries) error {
		for response, err := range newStream(ctx, retries, r.client.Sessions.StreamCode, request).all {
			if err != nil {
				return err
			}
			switch message := response.GetMessage().(type) {
			case *pb.StreamCodeResponse_Output:
				request.Offset = response.GetNextOffset()
				if err := o.OnOutput(codeOutput(message.Output)); err != nil {
					return err
				}
			case *pb.StreamCodeResponse_End:
				result = &CodeResult{
					CommandResult:        commandResult(message.End.GetResult()),
					CommandID:            request.CommandId,
					InterpreterRestarted: message.End.GetInterpreterRestarted(),
				}
				return nil
			}
		}
		return endedEarlyError()
	})
	return result, err
}

func codeOutput(message *pb.CodeOutput) CodeOutput {
	rich := func(kind CodeOutputKind, bundle *pb.MimeBundle) CodeOutput {
		return CodeOutput{Kind: kind, Text: string(bundle.GetData()["text/plain"]), Data: bundle.GetData()}
	}
	switch output := message.GetOutput().(type) {
	case *pb.CodeOutput_Display:
		return rich(CodeDisplay, output.Display)
	case *pb.CodeOutput_Value:
		return rich(CodeValue, output.Value)
	case *pb.CodeOutput_Error:
		return CodeOutput{Kind: CodeRaised, Text: output.Error.GetTraceback(), Exception: output.Error}
	case *pb.CodeOutput_Stderr:
		return CodeOutput{Kind: CodeStderr, Text: output.Stderr}
	}
	return CodeOutput{Kind: CodeStdout, Text: message.GetStdout()}
}

// Text joins the text of the outputs of one kind, as in result.Text(CodeStdout) or result.Text(CodeValue).
func (r *CodeResult) Text(kind CodeOutputKind) string {
	var text strings.Builder
	for _, output := range r.Outputs {
		if output.Kind == kind {
			text.WriteString(output.Text)
		}
	}
	return text.String()
}

// Images returns each figure, and whatever else has a PNG form.
func (r *CodeResult) Images() [][]byte {
	var images [][]byte
	for _, output := range r.Outputs {
		if png := output.Data["image/png"]; len(png) > 0 {
			images = append(images, png)
		}
	}
	return images
}

// Exception returns what the cell raised, or nil.
func (r *CodeResult) Exception() *CodeException {
	for _, output := range r.Outputs {
		if output.Exception != nil {
			return output.Exception
		}
	}
	return nil
}

// Err returns nil if the cell ran to its end, and otherwise a [*CodeFailedError].
func (r *CodeResult) Err() error {
	if r.OK() {
		return nil
	}
	return &CodeFailedError{Result: r}
}

// CodeFailedError is returned by [CodeResult.Err].
type CodeFailedError struct{ Result *CodeResult }

func (e *CodeFailedError) Error() string {
	if exception := e.Result.Exception(); exception != nil && e.Result.Outcome == OutcomeExited {
		return "sandkeeper: the cell raised " + quotedEnd(exception.GetName()+": "+exception.GetValue())
	}
	return "sandkeeper: the cell " + e.Result.describe()
}
