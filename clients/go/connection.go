package sandkeeper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// connection is what all the calls of one client share.
type connection struct {
	channel  *grpc.ClientConn
	retryFor time.Duration
	noWake   bool
	// Until the server has answered once, a failure to connect more likely means a wrong address.
	answered atomic.Bool
	// knowsNewerOptions is set once the server has shown that it is later than the first release.
	knowsNewerOptions atomic.Bool
	closed            chan struct{}
	closeOnce         sync.Once
	// cleanups is held for reading by each clean-up that runs in the background.
	cleanups sync.RWMutex
	// stopServer is set if the server is the client's own.
	stopServer func() error
}

func newConnection(channel *grpc.ClientConn, options Options) *connection {
	return &connection{
		channel:  channel,
		retryFor: max(cmp.Or(options.RetryFor, time.Minute), 0),
		noWake:   options.NoWake,
		closed:   make(chan struct{}),
	}
}

// applyNoWake sets the field no_wake, if the client has that option and the request has that field.
func (c *connection) applyNoWake(request proto.Message) {
	if !c.noWake {
		return
	}
	message := request.ProtoReflect()
	if field := message.Descriptor().Fields().ByName("no_wake"); field != nil {
		message.Set(field, protoreflect.ValueOfBool(true))
	}
}

func (c *connection) close() error {
	c.cleanups.Lock()
	defer c.cleanups.Unlock()
	c.closeOnce.Do(func() { close(c.closed) })
	err := c.channel.Close()
	if err == nil && c.stopServer != nil {
		return c.stopServer()
	}
	return err
}

// outcome turns what a stub returned into nil or an [*Error], and notes whether the server has answered.
func (c *connection) outcome(ctx context.Context, err error) error {
	if err == nil {
		c.answered.Store(true)
		return nil
	}
	received, details := status.Convert(err), Details(err)
	failure := &Error{
		Code:       received.Code(),
		Reason:     Reason(details.Reason),
		Message:    received.Message(),
		Metadata:   details.Metadata,
		RetryDelay: details.RetryDelay,
		received:   received,
	}
	switch {
	case failure.Reason != "":
		c.answered.Store(true)
	case c.isClosed():
		return closedError()
	case ctx.Err() != nil:
		return contextError(ctx)
	case failure.Code == codes.DeadlineExceeded:
		failure.Reason = ErrDeadlineExceeded
	case failure.Code == codes.Unimplemented:
		failure.Reason = ErrServerOutdated
		failure.Message = fmt.Sprintf(
			"the server at %s lacks this call; it may be older than this SDK (%s)", c.channel.Target(), failure.Message)
	// A Go string may hold any bytes, and gRPC reports one that a request cannot carry as its own fault.
	case failure.Code == codes.Internal && strings.Contains(failure.Message, "error while marshaling"):
		return invalid("a script, an argument or other text in the request is not UTF-8 (%s)", failure.Message)
	// A server that shuts down cancels the calls that it still has.
	case failure.Code == codes.Unavailable, failure.Code == codes.Canceled:
		failure.Code, failure.Reason, failure.received = codes.Unavailable, ErrConnectionFailed, nil
		failure.Message = fmt.Sprintf(
			"no connection to %s; start sandkeeper-server, or check SANDKEEPER_ADDRESS and SANDKEEPER_CA_FILE (%s)",
			c.channel.Target(), failure.Message)
	}
	return failure
}

func (c *connection) isClosed() bool {
	select {
	case <-c.closed:
		return true
	default:
		return false
	}
}

const cleanupTime = 30 * time.Second

// hasEnded says whether a failed call's context has ended, which its error may show a moment sooner.
func hasEnded(ctx context.Context, failure error) bool {
	return ctx.Err() != nil || errors.Is(failure, ErrDeadlineExceeded)
}

// cleanUpInBackground is for a call whose context has ended, and which must return now. Closing waits for it.
func (c *connection) cleanUpInBackground(ctx context.Context, cleanUp func(context.Context)) {
	if !c.cleanups.TryRLock() { // The client is closing.
		return
	}
	go func() {
		defer c.cleanups.RUnlock()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTime)
		defer cancel()
		cleanUp(ctx)
	}()
}

// forCleanup gives a context that has already ended some new time, since that is often why a clean-up runs.
func forCleanup(ctx context.Context) (context.Context, context.CancelFunc) {
	// A call can fail for its deadline a moment before the context says so.
	if deadline, has := ctx.Deadline(); ctx.Err() != nil || has && time.Until(deadline) < time.Second {
		return context.WithTimeout(context.WithoutCancel(ctx), cleanupTime)
	}
	return context.WithCancel(ctx)
}
