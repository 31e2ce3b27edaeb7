package sandkeeper

import pb "sandkeeper/sandkeeperv1"

// What the server only reports is returned as the API's own messages. Treat them as read-only.
type (
	// SandboxInfo is a sandbox's spec and state.
	SandboxInfo = pb.Sandbox
	// SessionInfo is how a session began.
	SessionInfo = pb.Session
	// CommandInfo is a command's record.
	CommandInfo = pb.Command
	// Health is the outcome of a health check.
	Health = pb.CheckSandboxHealthResponse
	// Usage is what a sandbox uses.
	Usage = pb.GetSandboxUsageResponse
	// Snapshot is a sandbox's files at one moment.
	Snapshot = pb.Snapshot
	// Volume is a directory that outlives sandboxes.
	Volume = pb.Volume
	// LogEntry is one line of a sandbox's log.
	LogEntry = pb.LogEntry
	// Event is something that happened to a sandbox or a volume.
	Event = pb.LifecycleEvent
	// Webhook is a URL that receives events.
	Webhook = pb.Webhook
	// WebhookDelivery is one event on its way to one webhook.
	WebhookDelivery = pb.WebhookDelivery
	// SearchResult holds the lines or names that a search found.
	SearchResult = pb.SearchFilesResponse
	// ServerInfo is a server's version, providers and limits.
	ServerInfo = pb.GetServerInfoResponse
)

// SandboxState is where a sandbox is in its life.
type SandboxState = pb.SandboxState

// The values of [SandboxState].
const (
	StateStopped   = pb.SandboxState_SANDBOX_STATE_STOPPED
	StateStarting  = pb.SandboxState_SANDBOX_STATE_STARTING
	StateRunning   = pb.SandboxState_SANDBOX_STATE_RUNNING
	StateUnhealthy = pb.SandboxState_SANDBOX_STATE_UNHEALTHY
	StateStopping  = pb.SandboxState_SANDBOX_STATE_STOPPING
	StateFailed    = pb.SandboxState_SANDBOX_STATE_FAILED
)

// NetworkMode is what a sandbox may connect to.
type NetworkMode = pb.NetworkMode

// The values of [NetworkMode].
const (
	NetworkNone      = pb.NetworkMode_NETWORK_MODE_NONE
	NetworkPublic    = pb.NetworkMode_NETWORK_MODE_PUBLIC
	NetworkAllowlist = pb.NetworkMode_NETWORK_MODE_ALLOWLIST
)

// RestartPolicy is whether a sandbox starts again by itself.
type RestartPolicy = pb.RestartPolicy

// The values of [RestartPolicy].
const (
	RestartNever     = pb.RestartPolicy_RESTART_POLICY_NEVER
	RestartOnFailure = pb.RestartPolicy_RESTART_POLICY_ON_FAILURE
	RestartAlways    = pb.RestartPolicy_RESTART_POLICY_ALWAYS
)

// IdleAction is what happens to an idle sandbox.
type IdleAction = pb.IdleAction

// The values of [IdleAction].
const (
	IdleStop    = pb.IdleAction_IDLE_ACTION_STOP
	IdleDestroy = pb.IdleAction_IDLE_ACTION_DESTROY
)

// Outcome is how a command ended.
type Outcome = pb.CommandOutcome

// The values of [Outcome].
const (
	OutcomeExited        = pb.CommandOutcome_COMMAND_OUTCOME_EXITED
	OutcomeSignaled      = pb.CommandOutcome_COMMAND_OUTCOME_SIGNALED
	OutcomeTimedOut      = pb.CommandOutcome_COMMAND_OUTCOME_TIMED_OUT
	OutcomeCancelled     = pb.CommandOutcome_COMMAND_OUTCOME_CANCELLED
	OutcomeOutOfMemory   = pb.CommandOutcome_COMMAND_OUTCOME_OUT_OF_MEMORY
	OutcomeLost          = pb.CommandOutcome_COMMAND_OUTCOME_LOST
	OutcomeFailedToStart = pb.CommandOutcome_COMMAND_OUTCOME_FAILED_TO_START
)

// StartFailure is why a command did not start.
type StartFailure = pb.StartFailure

// The values of [StartFailure].
const (
	StartFailureNotFound      = pb.StartFailure_START_FAILURE_NOT_FOUND
	StartFailureNotExecutable = pb.StartFailure_START_FAILURE_NOT_EXECUTABLE
	StartFailureBadDir        = pb.StartFailure_START_FAILURE_BAD_CWD
	StartFailureOther         = pb.StartFailure_START_FAILURE_OTHER
)

// DeliveryState is where a webhook's delivery stands.
type DeliveryState = pb.DeliveryState

// The values of [DeliveryState].
const (
	DeliveryPending   = pb.DeliveryState_DELIVERY_STATE_PENDING
	DeliveryDelivered = pb.DeliveryState_DELIVERY_STATE_DELIVERED
	DeliveryFailed    = pb.DeliveryState_DELIVERY_STATE_FAILED
)
