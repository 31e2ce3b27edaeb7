package sandkeeper

import (
	"bytes"
	"context"
	"io"
	"strings"
)

// chunkBytes is the most data that goes in one message.
const chunkBytes = 256 << 10

func sizeInMemory(source io.Reader) (size int, known bool) {
	switch source := source.(type) {
	case *bytes.Reader:
		return source.Len(), true
	case *bytes.Buffer:
		return source.Len(), true
	case *strings.Reader:
		return source.Len(), true
	}
	return 0, false
}

// copyChunks copies in pieces that fill a message where the source has that much, until ctx ends.
func copyChunks(ctx context.Context, sink io.Writer, source io.Reader) error {
	_, err := io.CopyBuffer(sink, interruptible(ctx, source), make([]byte, chunkBytes))
	return err
}

// interruptible returns a reader that fails when ctx ends, even if the source blocks. Nothing can interrupt
// the source's own Read, so that one is left to return in its own time, and no other is begun.
func interruptible(ctx context.Context, source io.Reader) io.Reader {
	if _, neverBlocks := sizeInMemory(source); neverBlocks {
		return source
	}
	return &interruptibleReader{ctx: ctx, source: source}
}

type interruptibleReader struct {
	ctx    context.Context
	source io.Reader
	// buffer is the reader's own, since an abandoned Read may still write to it.
	buffer []byte
}

func (r *interruptibleReader) Read(data []byte) (int, error) {
	if r.ctx.Err() != nil {
		return 0, contextError(r.ctx)
	}
	if len(r.buffer) < len(data) {
		r.buffer = make([]byte, len(data))
	}
	var (
		buffer = r.buffer[:len(data)]
		done   = make(chan struct{})
		size   int
		err    error
	)
	go func() {
		defer close(done)
		size, err = r.source.Read(buffer)
	}()
	select {
	case <-done:
		return copy(data, buffer[:size]), err
	case <-r.ctx.Done():
		return 0, contextError(r.ctx)
	}
}

// rewinder returns a function that puts the source back where it is now, or nil if the source cannot seek.
func rewinder(source io.Reader) func() error {
	seeker, ok := source.(io.Seeker)
	if !ok {
		return nil
	}
	start, err := seeker.Seek(0, io.SeekCurrent)
	if err != nil { // A pipe is an os.File too.
		return nil
	}
	return func() error {
		_, err := seeker.Seek(start, io.SeekStart)
		return err
	}
}
