package sandkeeper

import (
	"context"

	pb "sandkeeper/sandkeeperv1"
)

// Session is a shell with a directory, variables and jobs of its own. Its scripts run one at a time.
type Session struct {
	runner
	ID   string
	info *SessionInfo
}

// SessionOptions are the options of [Sandbox.CreateSession].
type SessionOptions struct {
	// ID is generated if it is empty.
	ID string
	// Dir is the initial directory, which must exist. The default is the sandbox's workdir.
	Dir string
	// Env holds variables, on top of the sandbox's.
	Env map[string]string
	// User is a name or a uid. The default is the sandbox's user.
	User string
}

// CreateSession makes a session, which lasts until it is deleted.
func (s *Sandbox) CreateSession(ctx context.Context, options *SessionOptions) (*Session, error) {
	o := orDefaults(options)
	request := &pb.CreateSessionRequest{SandboxId: s.ID, SessionId: idOrNew(o.ID), Cwd: o.Dir, Env: o.Env, User: o.User}
	response, err := call(ctx, s.client.retries(), s.client.Sessions.CreateSession, request)
	if err != nil {
		return nil, err
	}
	return s.session(response.GetSession()), nil
}

// GetSession returns a handle on a session that exists.
func (s *Sandbox) GetSession(ctx context.Context, id string) (*Session, error) {
	request := &pb.GetSessionRequest{SandboxId: s.ID, SessionId: id}
	response, err := call(ctx, s.client.retries(), s.client.Sessions.GetSession, request)
	if err != nil {
		return nil, err
	}
	return s.session(response.GetSession()), nil
}

// ListSessions returns the sandbox's sessions, in the order of their ids.
func (s *Sandbox) ListSessions(ctx context.Context) ([]*Session, error) {
	request := &pb.ListSessionsRequest{SandboxId: s.ID, PageSize: pageSize}
	return collect(paged(ctx, s.client, s.client.Sessions.ListSessions, request, &request.PageToken,
		func(page *pb.ListSessionsResponse) []*Session { return mapped(page.GetSessions(), s.session) }))
}

func (s *Sandbox) session(record *pb.Session) *Session {
	id := record.GetSessionId()
	return &Session{runner: runner{target: s.target, sessionID: id}, ID: id, info: record}
}

// Info says how the session began.
func (s *Session) Info() *SessionInfo { return s.info }

// Delete kills the session's commands and jobs, and ends its shell. Repeating it is no error.
// Like [Sandbox.Destroy], it works even after ctx has ended.
func (s *Session) Delete(ctx context.Context) error {
	ctx, cancel := forCleanup(ctx)
	defer cancel()
	request := &pb.DeleteSessionRequest{SandboxId: s.sandboxID, SessionId: s.ID}
	_, err := call(ctx, s.client.retries(), s.client.Sessions.DeleteSession, request)
	return ignoring(err, ErrSessionNotFound, ErrSandboxNotFound)
}
