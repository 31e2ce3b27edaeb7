package sandkeeper

import (
	"bytes"
	"context"
	"io"
	"slices"

	"google.golang.org/grpc"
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
	conn   *connection
	rpc    uploadRPC[Request, Response]
	stream grpc.ClientStreamingClient[Request, Response]
	err    error
}

func (rpc uploadRPC[Request, Response]) begin(ctx context.Context, conn *connection) (*upload[Request, Response], error) {
	u := &upload[Request, Response]{conn: conn, rpc: rpc}
	u.ctx, u.abort = context.WithCancel(ctx)
	var err error
	if u.stream, err = rpc.open(u.ctx); err != nil {
		err = conn.outcome(ctx, err)
	} else if rpc.header != nil {
		err = u.send(rpc.header)
	}
	if err != nil {
		u.abort()
		return nil, err
	}
	return u, nil
}

// run makes one attempt, with the data that produce writes. If produce fails, nothing is committed.
func (rpc uploadRPC[Request, Response]) run(
	ctx context.Context, conn *connection, produce func(io.Writer) error,
) (*Response, error) {
	u, err := rpc.begin(ctx, conn)
	if err != nil {
		return nil, err
	}
	defer u.abort()
	if err := produce(u); err != nil {
		return nil, err
	}
	return u.commit()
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
	response, err := u.stream.CloseAndRecv()
	return response, u.conn.outcome(u.ctx, err)
}

func (u *upload[Request, Response]) send(request *Request) error {
	// gRPC learns of a cancellation in the background, and might send a commit meanwhile.
	if u.err == nil && u.ctx.Err() != nil {
		u.err = contextError(u.ctx)
	}
	if u.err != nil {
		return u.err
	}
	err := u.stream.Send(request)
	if err == io.EOF { // The call has ended, and receiving tells why.
		if _, err = u.stream.CloseAndRecv(); err == nil {
			err = endedEarlyError()
		}
	}
	if err != nil {
		u.err = u.conn.outcome(u.ctx, err)
	}
	return u.err
}
