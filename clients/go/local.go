//go:build unix

package sandkeeper

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

const (
	localStartTime = 2 * time.Minute
	localStopTime  = 150 * time.Second
)

// LocalOptions are the options of [NewLocalClient].
type LocalOptions struct {
	// Program is the server's. The default is sandkeeper-server, from the PATH.
	Program string
	// Settings are the server's, by name, as in {"idle_timeout": "60"}.
	Settings map[string]string
}

// NewLocalClient starts a private server, for scripts and tests, and returns its client. ctx covers only the
// start. When the client is closed or this process dies, the server destroys its sandboxes and exits.
//
// The server listens on a Unix socket that only this user can reach, and has a temporary data directory.
// SANDKEEPER_* variables are ignored, since they could name a shared database.
func NewLocalClient(ctx context.Context, options *LocalOptions) (*Client, error) {
	// The server makes the directory, so that it also removes it, even if this process is killed.
	directory := filepath.Join(os.TempDir(), "sandkeeper-"+newID())
	address := "unix:" + filepath.Join(directory, "socket")
	server, err := localCommand(orDefaults(options), address, directory)
	if err != nil {
		return nil, err
	}
	stop, err := startLocal(ctx, server)
	if err != nil {
		return nil, err
	}
	client, err := connect(Options{Address: address})
	if err != nil {
		return nil, withCleanupFailure(err, stop())
	}
	client.conn.stopServer = stop
	return client, nil
}

func localCommand(o LocalOptions, address, directory string) (*exec.Cmd, error) {
	server := exec.Command(cmp.Or(o.Program, "sandkeeper-server"), "--ephemeral", "--listen="+address, "--data-dir="+directory)
	// A session of its own keeps Ctrl-C from killing it, so that this program can still clean up.
	server.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	server.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(strings.ToUpper(variable), "SANDKEEPER_")
	})
	// Only this user can call it, so it may mount whatever this user can reach.
	server.Env = append(server.Env, "SANDKEEPER_HOST_MOUNT_ROOTS=/")
	for name, value := range o.Settings {
		switch name = strings.ToLower(strings.ReplaceAll(name, "-", "_")); name {
		// An HTTP port would let any user of the machine mount this user's files.
		case "listen", "http_listen", "data_dir", "database_url", "config", "ephemeral":
			return nil, invalid("a private server chooses its own %s; run sandkeeper-server to set it", name)
		case "egress_proxy", "encryption_key", "next_encryption_key": // Any user can read a program's arguments.
			server.Env = append(server.Env, "SANDKEEPER_"+strings.ToUpper(name)+"="+value)
		default:
			server.Args = append(server.Args, "--"+strings.ReplaceAll(name, "_", "-")+"="+value)
		}
	}
	return server, nil
}

func startLocal(ctx context.Context, server *exec.Cmd) (stop func() error, err error) {
	log, err := os.CreateTemp("", "sandkeeper-log-")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	server.Stderr = log
	// The server exits when this pipe closes, as it does when this process dies.
	_, stdinErr := server.StdinPipe()
	stdout, stdoutErr := server.StdoutPipe()
	if err := errors.Join(os.Remove(log.Name()), stdinErr, stdoutErr); err != nil {
		return nil, err
	}
	if err := server.Start(); err != nil {
		return nil, fmt.Errorf("sandkeeper: a private server needs the Python package sandkeeper: %w", err)
	}
	// Either signal fails only if the server has already exited, which Wait reports.
	stop = func() error {
		_ = server.Process.Signal(syscall.SIGTERM)
		defer time.AfterFunc(localStopTime, func() { _ = server.Process.Kill() }).Stop()
		return server.Wait()
	}

	ctx, cancel := context.WithTimeout(ctx, localStartTime)
	defer cancel()
	greeting, err := bufio.NewReader(interruptible(ctx, stdout)).ReadString('\n')
	// The server shares the file's position, so that must not be moved.
	said, _ := io.ReadAll(io.NewSectionReader(log, 0, math.MaxInt64))
	if strings.HasPrefix(greeting, "Sandkeeper is listening on ") {
		warnOfMissingLimits(said)
		return stop, nil
	}
	_ = stop() // Its exit status adds nothing to what it said.
	if err != nil && err != io.EOF {
		return nil, err
	}
	return nil, fmt.Errorf("sandkeeper: the private server did not start: %s", quotedEnd(string(said)))
}

// warnOfMissingLimits passes on what matters from a private server's log, which nobody else reads.
func warnOfMissingLimits(log []byte) {
	for line := range bytes.Lines(log) {
		var entry map[string]any
		if json.Unmarshal(line, &entry) == nil && entry["missing_limit"] != nil {
			slog.Warn(fmt.Sprint("sandkeeper: ", entry["message"]))
		}
	}
}
