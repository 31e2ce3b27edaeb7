package sandkeeper

import (
	"fmt"
	"os"
	"path/filepath"
	"time"

	"google.golang.org/protobuf/types/known/fieldmaskpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "sandkeeper/sandkeeperv1"
)

// SandboxOptions says what a sandbox should be. A field's zero value is the server's default.
type SandboxOptions struct {
	// ID is generated if it is empty. The same ID with the same options finds the same sandbox again.
	ID string
	// Labels are the caller's own tags, for filtering lists, events and webhooks.
	Labels map[string]string
	// NoWait returns while the sandbox is still starting. Commands that are sent meanwhile wait for it.
	NoWait bool

	// Provider is where it runs, such as "local" or "docker".
	Provider string
	// Image is a container image, such as "python:3.12-slim".
	Image string
	// SnapshotID names the snapshot whose files it begins with.
	SnapshotID string
	// Mounts are volumes and host directories to show among its files.
	Mounts []Mount

	// Env holds variables for every command.
	Env map[string]string
	// SecretEnv is as Env, but encrypted at rest and never returned or logged.
	SecretEnv map[string]string
	// User is the name or uid that commands run as.
	User string
	// Sudo says whether that user may become root. By default it may in a local sandbox with no Image or User.
	Sudo *bool
	// Workdir is the absolute path in which sessions begin.
	Workdir string

	// MainCommand is a program and its arguments to run at every start. The sandbox stops when it ends.
	MainCommand []string
	// Port is exposed from the beginning, as the BaseUrl of [SandboxInfo].
	Port int
	// HealthCheck must pass before a create or a start returns.
	HealthCheck *HealthCheck
	// RestartPolicy applies when the main command ends or the sandbox dies.
	RestartPolicy RestartPolicy

	// Resources are its limits. One that the provider cannot enforce is refused.
	Resources Resources
	// Network is [NetworkNone] by default, and [NetworkAllowlist] if there are AllowedHosts.
	Network NetworkMode
	// AllowedHosts has entries such as "*.github.com", "pypi.org:443" or "10.2.0.0/16".
	AllowedHosts []string
	// Credentials are headers that the server adds to its HTTPS requests, and that it cannot read.
	Credentials []Credential

	// IdleTimeout is how long it may go without activity, or [Never].
	IdleTimeout time.Duration
	// IdleAction is what happens then.
	IdleAction IdleAction
	// TTL is how long after its creation it is destroyed. Set it if this program might be killed.
	TTL time.Duration
}

// Resources are limits on all of a sandbox's processes together. Zero is the provider's default.
type Resources struct {
	// CPUs is CPU time, in cores: 0.5 is half of one.
	CPUs         float64
	MemoryBytes  int64
	MaxProcesses int
	DiskBytes    int64
	// GPU is in the provider's words, such as "A10G" or "H100:2".
	GPU string
}

// HealthCheck runs inside the sandbox. Set exactly one of HTTPPath, TCPPort and Command.
type HealthCheck struct {
	// HTTPPath passes when a GET of it on the sandbox's Port has a status from 200 to 399.
	HTTPPath string
	// TCPPort passes when it accepts a connection.
	TCPPort int
	// Command is a program and its arguments, and passes when it exits with 0.
	Command []string
	// Interval is 10 s by default, and Timeout 5 s.
	Interval, Timeout time.Duration
	// FailureThreshold is how many failures in a row make the sandbox unhealthy; 3 by default.
	FailureThreshold int
}

// Mount is a directory from outside the sandbox. Set exactly one of VolumeID and HostPath.
type Mount struct {
	VolumeID string
	// HostPath is a directory on the server's host. A relative one begins at this process's directory.
	HostPath string
	// Path is the absolute path at which the sandbox sees it.
	Path     string
	ReadOnly bool
	// AllowFull starts the sandbox even if the volume is over its limit, in order to delete files from it.
	AllowFull bool
}

// Credential is a header that the server sets on every HTTPS request to one host.
type Credential struct {
	// Host has a port if that is not 443. The sandbox's network must allow it.
	Host string
	// Header is Authorization by default.
	Header string
	// Value is the header's whole value, such as "Bearer TOKEN".
	Value string
}

// String leaves out the value, so that printing a sandbox's options does not show it.
func (c Credential) String() string { return fmt.Sprintf("{%s %s ***}", c.Host, c.Header) }

// GoString does the same for %#v.
func (c Credential) GoString() string { return "sandkeeper.Credential" + c.String() }

// SandboxChanges says what to replace in a sandbox. A nil field changes nothing, and an empty one clears.
type SandboxChanges struct {
	Labels map[string]string
	// SecretEnv holds from the next command.
	SecretEnv map[string]string
	// Credentials hold from the next request.
	Credentials []Credential
	// Network and AllowedHosts replace the policy together, if either is set.
	Network      NetworkMode
	AllowedHosts []string
	// IdleTimeout may be [Never], or zero for the server's default.
	IdleTimeout *time.Duration
	// ExpireTime is when to destroy the sandbox. The zero time is never.
	ExpireTime *time.Time
}

func (o SandboxOptions) spec() (*pb.SandboxSpec, error) {
	spec := &pb.SandboxSpec{
		Provider:      o.Provider,
		Image:         o.Image,
		SnapshotId:    o.SnapshotID,
		Env:           o.Env,
		SecretEnv:     o.SecretEnv,
		User:          o.User,
		Sudo:          o.Sudo,
		Workdir:       o.Workdir,
		MainCommand:   o.MainCommand,
		Port:          clamped(o.Port),
		HealthCheck:   o.HealthCheck.message(),
		RestartPolicy: o.RestartPolicy,
		Resources:     o.Resources.message(),
		Network:       network(o.Network, o.AllowedHosts),
		Credentials:   mapped(o.Credentials, Credential.message),
		IdleTimeout:   duration(o.IdleTimeout),
		IdleAction:    o.IdleAction,
		Ttl:           duration(o.TTL),
	}
	for _, mount := range o.Mounts {
		message, err := mount.message()
		if err != nil {
			return nil, err
		}
		spec.Mounts = append(spec.Mounts, message)
	}
	return spec, nil
}

func (r Resources) message() *pb.Resources {
	return &pb.Resources{
		Cpus: r.CPUs, MemoryBytes: r.MemoryBytes, MaxProcesses: clamped(r.MaxProcesses), DiskBytes: r.DiskBytes, Gpu: r.GPU,
	}
}

func (h *HealthCheck) message() *pb.HealthCheck {
	if h == nil {
		return nil
	}
	return &pb.HealthCheck{
		HttpPath:         h.HTTPPath,
		TcpPort:          clamped(h.TCPPort),
		Command:          h.Command,
		Interval:         duration(h.Interval),
		Timeout:          duration(h.Timeout),
		FailureThreshold: clamped(h.FailureThreshold),
	}
}

func (m Mount) message() (*pb.Mount, error) {
	if m.HostPath != "" && m.HostPath[0] != '/' {
		directory, err := os.Getwd()
		if err != nil {
			return nil, err
		}
		// Not filepath.Abs, which would drop a link together with the ".." after it.
		m.HostPath = filepath.ToSlash(directory) + "/" + m.HostPath
	}
	return &pb.Mount{
		VolumeId: m.VolumeID, HostPath: m.HostPath, Path: m.Path, ReadOnly: m.ReadOnly, AllowFull: m.AllowFull,
	}, nil
}

func (c Credential) message() *pb.Credential {
	return &pb.Credential{Host: c.Host, Header: c.Header, Value: c.Value}
}

func network(mode NetworkMode, hosts []string) *pb.Network {
	switch {
	case mode != 0:
		return &pb.Network{Mode: mode, AllowedHosts: hosts}
	case len(hosts) > 0:
		return &pb.Network{Mode: NetworkAllowlist, AllowedHosts: hosts}
	case hosts != nil:
		return &pb.Network{Mode: NetworkNone}
	}
	return nil
}

func (c SandboxChanges) request() *pb.UpdateSandboxRequest {
	request := &pb.UpdateSandboxRequest{
		Labels:      c.Labels,
		SecretEnv:   c.SecretEnv,
		Credentials: mapped(c.Credentials, Credential.message),
		Network:     network(c.Network, c.AllowedHosts),
		IdleTimeout: duration(orDefaults(c.IdleTimeout)),
		UpdateMask:  &fieldmaskpb.FieldMask{},
	}
	if expiry := orDefaults(c.ExpireTime); !expiry.IsZero() {
		request.ExpireTime = timestamppb.New(expiry)
	}
	for field, isGiven := range map[string]bool{
		"labels":       c.Labels != nil,
		"secret_env":   c.SecretEnv != nil,
		"credentials":  c.Credentials != nil,
		"network":      request.Network != nil,
		"idle_timeout": c.IdleTimeout != nil,
		"expire_time":  c.ExpireTime != nil,
	} {
		if isGiven {
			request.UpdateMask.Paths = append(request.UpdateMask.Paths, field)
		}
	}
	return request
}
