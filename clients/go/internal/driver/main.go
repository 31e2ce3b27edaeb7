// Driver does the jobs of the table of retry scenarios. tests/integration/sdks/drivers.py has the contract.
package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"strings"
	"sync"
	"time"

	"sandkeeper"
)

type job struct {
	ID, Address, Output, Op                   string
	SandboxID                                 string   `json:"sandbox_id"`
	CommandID                                 string   `json:"command_id"`
	RetryFor                                  *float64 `json:"retry_for"`
	Deadline                                  float64
	Script, Code, Until, Path, Source, Target string
}

type answer struct {
	ID       string `json:"id"`
	Error    string `json:"error,omitempty"`
	Outcome  string `json:"outcome,omitempty"`
	ExitCode int    `json:"exit_code"`
}

func main() {
	var printing sync.Mutex
	for lines := bufio.NewReader(os.Stdin); ; {
		var j job
		line, err := lines.ReadBytes('\n')
		if err == io.EOF {
			return
		}
		if err := cmp.Or(err, json.Unmarshal(line, &j)); err != nil {
			log.Fatal(err)
		}
		go func() {
			answer := j.answer()
			printing.Lock()
			defer printing.Unlock()
			if err := json.NewEncoder(os.Stdout).Encode(answer); err != nil {
				log.Fatal(err)
			}
		}()
	}
}

func (j job) answer() answer {
	end, err := j.run()
	if failure, ok := errors.AsType[*sandkeeper.Error](err); ok && failure.Reason != "" {
		return answer{ID: j.ID, Error: string(failure.Reason)}
	} else if err != nil {
		return answer{ID: j.ID, Error: err.Error()}
	} else if end == nil {
		return answer{ID: j.ID}
	}
	outcome := strings.ToLower(strings.TrimPrefix(end.Outcome.String(), "COMMAND_OUTCOME_"))
	return answer{ID: j.ID, Outcome: outcome, ExitCode: end.ExitCode}
}

func seconds(count float64) time.Duration { return time.Duration(count * float64(time.Second)) }

func (j job) run() (*sandkeeper.CommandResult, error) {
	options := sandkeeper.Options{Address: j.Address}
	if j.RetryFor != nil {
		options.RetryFor = cmp.Or(seconds(*j.RetryFor), sandkeeper.Never)
	}
	client, err := sandkeeper.NewClient(options)
	if err != nil {
		return nil, err
	}
	defer client.Close()
	output, err := os.OpenFile(j.Output, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return nil, err
	}
	defer output.Close()
	ctx := context.Background()
	box, err := client.GetSandbox(ctx, j.SandboxID)
	if err != nil {
		return nil, err
	}
	if j.Deadline > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, seconds(j.Deadline))
		defer cancel()
	}
	switch j.Op {
	case "exec", "stream", "spawn", "follow":
		result, err := j.runCommand(ctx, box, output)
		if err != nil {
			return nil, err
		}
		_, err = output.WriteString(result.Stdout)
		return &result.CommandResult, err
	case "run_code", "stream_code":
		return j.runCell(ctx, box, output)
	case "logs", "events", "watch":
		return nil, j.follow(ctx, client, box, output)
	}
	return nil, j.transfer(ctx, box.Files, output)
}

// oneShot hides a file's Seek.
type oneShot struct{ io.Reader }

func (j job) runCommand(ctx context.Context, box *sandkeeper.Sandbox, output io.Writer) (*sandkeeper.ExecResult, error) {
	cmd := sandkeeper.Cmd{Script: j.Script}
	switch {
	case j.Op == "spawn":
		command, err := box.Spawn(ctx, cmd)
		if err != nil {
			return nil, err
		}
		return command.Wait(ctx, nil)
	case j.Op == "follow":
		command, err := box.GetCommand(ctx, j.CommandID)
		if err != nil {
			return nil, err
		}
		return command.Wait(ctx, &sandkeeper.WaitOptions{Stdout: output})
	case j.Op == "stream":
		cmd.Stdout = output
	case j.Source != "":
		source, err := os.Open(j.Source)
		if err != nil {
			return nil, err
		}
		defer source.Close()
		cmd.Stdin = oneShot{source}
	}
	return box.Exec(ctx, cmd)
}

func (j job) runCell(ctx context.Context, box *sandkeeper.Sandbox, output io.Writer) (*sandkeeper.CommandResult, error) {
	var options sandkeeper.CodeOptions
	if j.Op == "stream_code" {
		options.OnOutput = func(piece sandkeeper.CodeOutput) (err error) {
			if piece.Kind == sandkeeper.CodeStdout {
				_, err = io.WriteString(output, piece.Text)
			}
			return err
		}
	}
	result, err := box.RunCode(ctx, j.Code, &options)
	if err != nil {
		return nil, err
	}
	_, err = io.WriteString(output, result.Text(sandkeeper.CodeStdout))
	return &result.CommandResult, err
}

func (j job) follow(ctx context.Context, client *sandkeeper.Client, box *sandkeeper.Sandbox, output io.Writer) error {
	switch j.Op {
	case "logs":
		for entry, err := range box.StreamLogs(ctx, &sandkeeper.StreamLogsOptions{FromBeginning: true}) {
			if err != nil {
				return err
			}
			if fmt.Fprintln(output, entry.Line); entry.Line == j.Until {
				return nil
			}
		}
	case "events":
		for event, err := range client.StreamEvents(ctx, &sandkeeper.StreamEventsOptions{SandboxID: box.ID, FromBeginning: true}) {
			if err != nil {
				return err
			}
			if fmt.Fprintln(output, event.EventId); event.EventType == j.Until {
				return nil
			}
		}
	case "watch":
		watcher, err := box.Files.Watch(ctx, j.Path, nil)
		if err != nil {
			return err
		}
		defer watcher.Close()
		fmt.Fprintln(output, "ready")
		for change, err := range watcher.Changes() {
			if err != nil {
				return err
			}
			if fmt.Fprintln(output, change.Kind); change.Kind == sandkeeper.FileOverflow {
				return nil
			}
		}
	}
	return errors.New("the stream ended early")
}

func (j job) transfer(ctx context.Context, files *sandkeeper.Files, output io.Writer) error {
	switch j.Op {
	case "read":
		data, err := files.ReadFile(ctx, j.Path)
		if err == nil {
			_, err = output.Write(data)
		}
		return err
	case "read_stream":
		file, err := files.Open(ctx, j.Path)
		if err != nil {
			return err
		}
		defer file.Close()
		_, err = io.Copy(output, file)
		return err
	case "download":
		return files.Download(ctx, j.Path, j.Target, nil)
	case "write":
		data, err := os.ReadFile(j.Source)
		if err != nil {
			return err
		}
		return files.WriteFile(ctx, j.Path, data, 0)
	case "write_stream":
		source, err := os.Open(j.Source)
		if err != nil {
			return err
		}
		defer source.Close()
		return files.WriteFrom(ctx, j.Path, oneShot{source}, 0)
	case "upload":
		return files.Upload(ctx, j.Source, j.Path, nil)
	case "move":
		return files.Move(ctx, j.Path, j.Target, nil)
	}
	return fmt.Errorf("no such op: %s", j.Op)
}
