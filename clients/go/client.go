// Package sandkeeper runs commands, code and file transfers in the sandboxes of a Sandkeeper server.
//
// [Client.CreateSandbox] returns a [Sandbox], from which most else is reached. A call's context covers its
// retries too. Wherever a method takes a pointer to options, nil means the defaults. A failed call returns
// an [*Error], which [errors.Is] matches against a [Reason]. The messages and stubs are in sandkeeperv1.
package sandkeeper

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	pb "sandkeeper/sandkeeperv1"
)

// Options says how to reach a server. The zero value reads the environment.
type Options struct {
	// Address is host:port (plain text on loopback, TLS elsewhere or with a CAFile), http://host:port,
	// https://host:port or unix:PATH. It defaults to SANDKEEPER_ADDRESS, then 127.0.0.1:50051.
	Address string
	// APIKey defaults to SANDKEEPER_API_KEY.
	APIKey string
	// CAFile holds the PEM certificates to trust. It defaults to SANDKEEPER_CA_FILE, then the system's.
	CAFile string
	// DialOptions are applied last.
	DialOptions []grpc.DialOption
	// RetryFor is how long a call that is safe to repeat waits for a server that has gone away. Zero is a
	// minute, and [Never] turns retries off. It has no effect on the stubs, which never retry.
	RetryFor time.Duration
	// NoWake is for dashboards. Reading files, sessions and commands then neither wakes a sandbox nor keeps it
	// awake, and is [ErrSandboxStopped] if it does not run. It has no effect on the stubs.
	NoWake bool
}

// Client is a connection to a server. Its fields are the generated stubs, for what its methods do not cover.
// It is safe for concurrent use, and so are the handles that it returns.
type Client struct {
	Sandboxes pb.SandboxServiceClient
	Sessions  pb.SessionServiceClient
	Files     pb.FileServiceClient
	Volumes   pb.VolumeServiceClient
	Webhooks  pb.WebhookServiceClient
	conn      *connection
}

// NewClient returns a client that connects on first use, and again whenever the connection breaks.
func NewClient(options Options) (*Client, error) {
	options.Address = cmp.Or(options.Address, os.Getenv("SANDKEEPER_ADDRESS"), "127.0.0.1:50051")
	options.APIKey = cmp.Or(options.APIKey, os.Getenv("SANDKEEPER_API_KEY"))
	options.CAFile = cmp.Or(options.CAFile, os.Getenv("SANDKEEPER_CA_FILE"))
	return connect(options)
}

// connect takes nothing from the environment.
func connect(options Options) (*Client, error) {
	target, transport, err := transportFor(strings.TrimSpace(options.Address), options.CAFile)
	if err != nil {
		return nil, fmt.Errorf("sandkeeper: reading the CA file: %w", err)
	}
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = firstPause, longestPause
	dial := []grpc.DialOption{
		grpc.WithTransportCredentials(transport),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 20 * time.Second}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 30 * time.Second}),
	}
	if key := strings.TrimSpace(options.APIKey); key != "" {
		dial = append(dial, grpc.WithPerRPCCredentials(bearer(key)))
	}
	conn, err := grpc.NewClient(target, append(dial, options.DialOptions...)...)
	if err != nil {
		return nil, fmt.Errorf("sandkeeper: %w", err)
	}
	return &Client{
		Sandboxes: pb.NewSandboxServiceClient(conn),
		Sessions:  pb.NewSessionServiceClient(conn),
		Files:     pb.NewFileServiceClient(conn),
		Volumes:   pb.NewVolumeServiceClient(conn),
		Webhooks:  pb.NewWebhookServiceClient(conn),
		conn:      newConnection(conn, options),
	}, nil
}

// Close ends every open call and watch. Sandboxes go on running. It first waits, for at most 30 s, for the
// clean-up after any [Client.CreateSandbox], Fork or Spawn whose context ended.
func (c *Client) Close() error { return c.conn.close() }

// ServerInfo returns the server's version, its providers with what each can do, and its limits.
func (c *Client) ServerInfo(ctx context.Context) (*ServerInfo, error) {
	return call(ctx, c.retries(), c.Sandboxes.GetServerInfo, &pb.GetServerInfoRequest{})
}

func transportFor(address, caFile string) (string, credentials.TransportCredentials, error) {
	address = strings.TrimSuffix(address, "/")
	if target, plain := strings.CutPrefix(address, "http://"); plain || strings.HasPrefix(address, "unix:") {
		return target, insecure.NewCredentials(), nil
	}
	target, secure := strings.CutPrefix(address, "https://")
	if _, _, err := net.SplitHostPort(target); err != nil && !secure {
		target += ":50051"
	}
	if caFile != "" {
		transport, err := credentials.NewClientTLSFromFile(caFile, "")
		return target, transport, err
	}
	host, _, _ := net.SplitHostPort(target)
	if !secure && (strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback()) {
		return target, insecure.NewCredentials(), nil
	}
	return target, credentials.NewTLS(nil), nil
}

type bearer string

func (key bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(key)}, nil
}

// RequireTransportSecurity is false because the address decides: loopback needs no TLS.
func (bearer) RequireTransportSecurity() bool { return false }
