package sandkeeper

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"
	"sync"

	pb "sandkeeper/sandkeeperv1"
)

// smallWriteBytes is a size that a running command is given even when its sandbox is full.
const smallWriteBytes = 16 << 10

// splitInput puts the input in the spec if it is short and in memory, and otherwise returns it to be streamed.
func splitInput(cmd Cmd) (spec *pb.CommandSpec, streamed io.Reader, err error) {
	spec = cmd.spec()
	if size, known := sizeInMemory(cmd.Stdin); !known || size > chunkBytes {
		return spec, cmd.Stdin, nil
	}
	spec.Stdin, err = io.ReadAll(cmd.Stdin)
	return spec, nil, err
}

// Stdin returns the command's input, which needs OpenStdin or a terminal. A Write waits while the command is
// not reading, and Close ends the input. Use one such writer at a time. ctx covers all its calls.
func (c *Command) Stdin(ctx context.Context) io.WriteCloser {
	return &stdinWriter{ctx: ctx, command: c, offset: unknownOffset}
}

const unknownOffset = -1

// stdinWriter names the offset of each write, so that repeating one is safe.
type stdinWriter struct {
	ctx     context.Context
	command *Command
	mutex   sync.Mutex
	offset  int64
}

func (w *stdinWriter) Write(data []byte) (written int, err error) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	for piece := range slices.Chunk(data, chunkBytes) {
		if err := w.writePiece(piece); err != nil {
			return written, err
		}
		written += len(piece)
	}
	return written, nil
}

// writePiece falls back on small writes, since what fills the sandbox may be waiting for this very command.
func (w *stdinWriter) writePiece(piece []byte) error {
	impatient := w.command.client.retries()
	impatient.failsWhenOverloaded = true
	if err := w.send(impatient, piece, false); !errors.Is(err, ErrOverloaded) {
		return err
	}
	for part := range slices.Chunk(piece, smallWriteBytes) {
		if err := w.send(w.command.client.retries(), part, false); err != nil {
			return err
		}
	}
	return nil
}

func (w *stdinWriter) Close() error {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	return w.send(w.command.client.retries(), nil, true)
}

func (w *stdinWriter) send(retries *retries, data []byte, isLast bool) error {
	client := w.command.client
	request := &pb.WriteStdinRequest{SandboxId: w.command.sandboxID, CommandId: w.command.ID}
	if w.offset == unknownOffset {
		response, err := call(w.ctx, client.retries(), client.Sessions.WriteStdin, request)
		if err != nil {
			return err
		}
		w.offset = response.GetNextOffset()
	}
	request.Offset, request.Data, request.Close = new(w.offset), bytes.Clone(data), isLast
	_, err := call(w.ctx, retries, client.Sessions.WriteStdin, request)
	if err == nil {
		w.offset += int64(len(data))
	}
	return err
}

// feed writes a new command's input. The command need not read all of it.
func (c *Command) feed(ctx context.Context, input io.Reader, thenClose bool) error {
	writer := &stdinWriter{ctx: ctx, command: c}
	err := copyChunks(ctx, writer, input)
	if err == nil && thenClose {
		err = writer.Close()
	}
	return ignoring(err, ErrStdinClosed)
}

// feeder writes the input while the caller reads the output; one after the other would deadlock.
type feeder struct {
	cancel  context.CancelFunc
	running sync.WaitGroup
	failure error
}

func startFeeder(ctx context.Context, command *Command, input io.Reader) *feeder {
	ctx, cancel := context.WithCancel(ctx)
	f := &feeder{cancel: cancel}
	f.running.Go(func() {
		if err := command.feed(ctx, input, true); err != nil && ctx.Err() == nil {
			f.failure = err
			// If its input were only closed, the command would take the part that it got for the whole.
			// Should the kill fail, the command's own stream fails for the same cause.
			_ = command.kill(ctx, command.client.retries(), 0)
		}
	})
	return f
}

// stop ends the feeder, if there is one, and returns why it had failed before that.
func (f *feeder) stop() error {
	if f == nil {
		return nil
	}
	f.cancel()
	f.running.Wait()
	return f.failure
}
