package sandkeeper

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"syscall"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Reason is the stable name of a kind of failure. Pass one to [errors.Is].
type Reason string

func (r Reason) Error() string { return "sandkeeper: " + string(r) }

// These do not come from the server.
const (
	// ErrConnectionFailed means that the server could not be reached, or that the connection broke.
	ErrConnectionFailed Reason = "CONNECTION_FAILED"
	// ErrClientClosed means that the client was closed before the call ended.
	ErrClientClosed Reason = "CLIENT_CLOSED"
	// ErrServerOutdated means that the server lacks the call or one of its options. Nothing was done.
	ErrServerOutdated Reason = "SERVER_OUTDATED"
)

// Each of these matches every error that has its status code. So do [ErrInvalidArgument],
// [ErrDeadlineExceeded], [ErrUnauthenticated] and [ErrInternal].
const (
	ErrAborted            Reason = "ABORTED"
	ErrAlreadyExists      Reason = "ALREADY_EXISTS"
	ErrFailedPrecondition Reason = "FAILED_PRECONDITION"
	ErrNotFound           Reason = "NOT_FOUND"
	ErrOutOfRange         Reason = "OUT_OF_RANGE"
	ErrPermissionDenied   Reason = "PERMISSION_DENIED"
	ErrResourceExhausted  Reason = "RESOURCE_EXHAUSTED"
	ErrUnavailable        Reason = "UNAVAILABLE"
)

var standardErrors = map[Reason]error{
	ErrFileNotFound:         fs.ErrNotExist,
	ErrFileExists:           fs.ErrExist,
	ErrFilePermissionDenied: fs.ErrPermission,
	ErrIsDirectory:          syscall.EISDIR,
	ErrNotDirectory:         syscall.ENOTDIR,
	ErrDirectoryNotEmpty:    syscall.ENOTEMPTY,
	ErrDeadlineExceeded:     context.DeadlineExceeded,
}

// Error is a failed call. [errors.Is] matches it against its [Reason], the Reason that is named for its
// status code, and the standard library's error of the same meaning, such as [fs.ErrNotExist].
type Error struct {
	// Code is the gRPC status code.
	Code codes.Code
	// Reason is empty if neither the server nor this package named one, as when the context was cancelled.
	Reason Reason
	// Message says what went wrong, for people.
	Message string
	// Metadata holds facts about the error, such as "field" or "phase".
	Metadata map[string]string
	// RetryDelay is how long to wait before trying again, or zero where waiting does not help.
	RetryDelay time.Duration

	received *status.Status
	cause    error
}

func (e *Error) Error() string { return "sandkeeper: " + e.Message }

// Is serves [errors.Is].
func (e *Error) Is(target error) bool {
	if reason, ok := target.(Reason); ok {
		return reason == e.Reason || string(reason) == code.Code(e.Code).String()
	}
	return target == standardErrors[e.Reason]
}

// Unwrap returns the context's error and its cause, if the call failed because its context ended.
func (e *Error) Unwrap() error { return e.cause }

// GRPCStatus lets [Details] and gRPC's package status read the error.
func (e *Error) GRPCStatus() *status.Status {
	if e.received != nil {
		return e.received
	}
	return status.New(e.Code, e.Message)
}

// invalid reports a mistake that is found before any call is made.
func invalid(format string, arguments ...any) error {
	return &Error{Code: codes.InvalidArgument, Reason: ErrInvalidArgument, Message: fmt.Sprintf(format, arguments...)}
}

// contextError describes the end of ctx, which must have ended.
func contextError(ctx context.Context) *Error {
	ended := &Error{Code: codes.Canceled, Message: "the call was cancelled", cause: errors.Join(ctx.Err(), context.Cause(ctx))}
	if ctx.Err() == context.DeadlineExceeded {
		ended.Code, ended.Reason, ended.Message = codes.DeadlineExceeded, ErrDeadlineExceeded, "the deadline passed"
	}
	return ended
}

func closedError() error {
	return &Error{Code: codes.Canceled, Reason: ErrClientClosed, Message: "the client is closed"}
}

func endedEarlyError() error {
	return &Error{Code: codes.Internal, Reason: ErrInternal, Message: "the server ended the stream without a result"}
}

// ignoring returns nil for an error that has one of the reasons.
func ignoring(err error, reasons ...Reason) error {
	for _, reason := range reasons {
		if errors.Is(err, reason) {
			return nil
		}
	}
	return err
}

// ErrorDetails is what the server said about a failed call, beyond its status code.
type ErrorDetails struct {
	// Reason is a stable name such as SANDBOX_NOT_FOUND. It is empty if the error is not the server's.
	Reason string
	// Metadata holds facts about the error, such as "field" or "phase".
	Metadata map[string]string
	// RetryDelay is how long to wait before trying again, or zero where waiting does not help.
	RetryDelay time.Duration
}

// Details reads the google.rpc.ErrorInfo and RetryInfo of a call's error, which may be wrapped.
func Details(err error) ErrorDetails {
	var details ErrorDetails
	for _, detail := range status.Convert(err).Details() {
		switch detail := detail.(type) {
		case *errdetails.ErrorInfo:
			details.Reason, details.Metadata = detail.GetReason(), detail.GetMetadata()
		case *errdetails.RetryInfo:
			details.RetryDelay = detail.GetRetryDelay().AsDuration()
		}
	}
	return details
}

// withCleanupFailure mentions a failed clean-up, and leaves err as the only error to match.
func withCleanupFailure(err, cleanup error) error {
	if cleanup == nil {
		return err
	}
	return fmt.Errorf("%w (cleaning up failed too: %v)", err, cleanup)
}
