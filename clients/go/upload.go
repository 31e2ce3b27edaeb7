package sandkeeper

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"slices"

	"google.golang.org/grpc"

	"sandkeeper/internal/archive"
)

// uploadRPC describes a call that takes a header, any number of pieces of data, and then a commit.
type uploadRPC[Request, Response any] struct {
	open func(context.Context, ...grpc.CallOption) (grpc.ClientStreamingClient[Request, Response], error)
	// header is nil for a call that has none.
	header *Request
	data   func([]byte) *Request
	commit *Request
}

// upload is one attempt at such a call. Unless it is committed, the server changes nothing.
type upload[Request, Response any] struct {
	ctx    context.Context
	abort  context.CancelFunc
	rpc    uploadRPC[Request, Response]
	stream grpc.ClientStreamingClient[Request, Response]

	// open ends when the call does, which may be long before the commit. Only then may the rest be read.
	open     context.Context
	response *Response
	err      error
}

func (rpc uploadRPC[Request, Response]) begin(ctx context.Context, conn *connection) (*upload[Request, Response], error) {
	u := &upload[Request, Response]{rpc: rpc, response: new(Response)}
	u.ctx, u.abort = context.WithCancel(ctx)
	var err error
	if u.stream, err = rpc.open(u.ctx); err != nil {
		u.abort()
		return nil, conn.outcome(ctx, err)
	}
	var ended context.CancelFunc
	u.open, ended = context.WithCancel(context.Background())
	go func() {
		defer ended()
		u.err = conn.outcome(u.ctx, u.stream.RecvMsg(u.response))
	}()
	if rpc.header != nil {
		if err := u.send(rpc.header); err != nil {
			u.abort()
			return nil, err
		}
	}
	return u, nil
}

// run makes one attempt, with the data that produce writes. If produce fails, nothing is committed.
// The context that produce gets ends with the call, so that it need not wait for a source in vain.
func (rpc uploadRPC[Request, Response]) run(
	ctx context.Context, conn *connection, produce func(open context.Context, sink io.Writer) error,
) (*Response, error) {
	u, err := rpc.begin(ctx, conn)
	if err != nil {
		return nil, err
	}
	defer u.abort()
	if err := produce(u.open, u); err != nil {
		if u.open.Err() != nil {
			return nil, u.earlyEnd()
		}
		return nil, err
	}
	return u.commit()
}

// sendFrom uploads what the source has. It begins again after a break only if the source can be rewound.
func (rpc uploadRPC[Request, Response]) sendFrom(
	ctx context.Context, client *Client, source io.Reader, onProgress func(int64),
) (response *Response, err error) {
	rewind := rewinder(source)
	if rewind == nil {
		return rpc.run(ctx, client.conn, func(open context.Context, sink io.Writer) error {
			return copyChunks(open, counting(sink, onProgress), source)
		})
	}
	err = client.retries().do(ctx, func() (err error) {
		if err := rewind(); err != nil {
			return err
		}
		// Only ctx may abandon a Read here. One that outlived its attempt would take bytes from the next.
		response, err = rpc.run(ctx, client.conn, func(_ context.Context, sink io.Writer) error {
			return copyChunks(ctx, counting(sink, onProgress), source)
		})
		return err
	})
	return response, err
}

// sendDirectory uploads a local directory as a tar archive, and begins again after a break.
func (rpc uploadRPC[Request, Response]) sendDirectory(
	ctx context.Context, client *Client, directory string, exclusions archive.Exclusions, onProgress func(int64),
) (response *Response, err error) {
	err = client.retries().do(ctx, func() (err error) {
		response, err = rpc.run(ctx, client.conn, func(open context.Context, sink io.Writer) error {
			return archive.Pack(open, counting(sink, onProgress), directory, exclusions)
		})
		return err
	})
	return response, err
}

func (u *upload[Request, Response]) Write(data []byte) (written int, err error) {
	for piece := range slices.Chunk(data, chunkBytes) {
		if err := u.send(u.rpc.data(bytes.Clone(piece))); err != nil {
			return written, err
		}
		written += len(piece)
	}
	return written, nil
}

func (u *upload[Request, Response]) commit() (*Response, error) {
	if err := u.send(u.rpc.commit); err != nil {
		return nil, err
	}
	_ = u.stream.CloseSend() // The call's outcome tells of any failure.
	<-u.open.Done()
	return u.response, u.err
}

func (u *upload[Request, Response]) send(request *Request) error {
	// gRPC learns of a cancellation in the background, and might send a commit meanwhile.
	if u.ctx.Err() != nil {
		return contextError(u.ctx)
	}
	if u.stream.Send(request) != nil {
		return u.earlyEnd()
	}
	return nil
}

// earlyEnd returns why the call ended before its commit.
func (u *upload[Request, Response]) earlyEnd() error {
	<-u.open.Done()
	return cmp.Or(u.err, endedEarlyError())
}
