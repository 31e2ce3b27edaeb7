package sandkeeper

import (
	"context"
	"iter"
	"time"

	pb "sandkeeper/sandkeeperv1"
)

// WebhookOptions are the options of [Client.CreateWebhook].
type WebhookOptions struct {
	// ID is generated if it is empty.
	ID string
	// Types and Labels choose the events, where they are set. An event must have all the labels.
	Types  []string
	Labels map[string]string
}

// CreateWebhook has the events from now on posted to a URL. Save the secret, which verifies them.
func (c *Client) CreateWebhook(ctx context.Context, url string, options *WebhookOptions) (webhook *Webhook, secret string, err error) {
	o := orDefaults(options)
	request := &pb.CreateWebhookRequest{Url: url, WebhookId: idOrNew(o.ID), EventTypes: o.Types, Labels: o.Labels}
	response, err := call(ctx, c.retries(), c.Webhooks.CreateWebhook, request)
	return response.GetWebhook(), response.GetSecret(), err
}

// ListWebhooks returns all the webhooks.
func (c *Client) ListWebhooks(ctx context.Context) ([]*Webhook, error) {
	request := &pb.ListWebhooksRequest{PageSize: pageSize}
	return collect(paged(ctx, c, c.Webhooks.ListWebhooks, request, &request.PageToken, (*pb.ListWebhooksResponse).GetWebhooks))
}

// DeleteWebhook removes a webhook and its deliveries.
func (c *Client) DeleteWebhook(ctx context.Context, id string) error {
	_, err := call(ctx, c.onlyIfRefused(), c.Webhooks.DeleteWebhook, &pb.DeleteWebhookRequest{WebhookId: id})
	return err
}

// RotateWebhookSecret returns a new secret. For the overlap, deliveries are signed with the old one too.
// An overlap of zero is the server's default, and [Never] drops the old secret at once.
func (c *Client) RotateWebhookSecret(ctx context.Context, id string, overlap time.Duration) (string, error) {
	request := &pb.RotateWebhookSecretRequest{WebhookId: id, Overlap: duration(overlap)}
	response, err := call(ctx, c.onlyIfRefused(), c.Webhooks.RotateWebhookSecret, request)
	return response.GetSecret(), err
}

// DeliveryFilter chooses the deliveries that agree with each field that is set.
type DeliveryFilter struct {
	WebhookID string
	EventID   string
	State     DeliveryState
}

// ListWebhookDeliveries yields the deliveries that match, each with the outcome of its last attempt.
func (c *Client) ListWebhookDeliveries(ctx context.Context, filter *DeliveryFilter) iter.Seq2[*WebhookDelivery, error] {
	f := orDefaults(filter)
	return func(yield func(*WebhookDelivery, error) bool) {
		request := &pb.ListWebhookDeliveriesRequest{WebhookId: f.WebhookID, EventId: f.EventID, State: f.State, PageSize: pageSize}
		rpc := c.Webhooks.ListWebhookDeliveries
		paged(ctx, c, rpc, request, &request.PageToken, (*pb.ListWebhookDeliveriesResponse).GetDeliveries)(yield)
	}
}

// RedeliverEvents sends a webhook what followed the cursor, or with none every event that is kept.
// It also enables a webhook that was disabled.
func (c *Client) RedeliverEvents(ctx context.Context, webhookID, cursor string) error {
	request := &pb.RedeliverEventsRequest{WebhookId: webhookID, Cursor: cursor}
	_, err := call(ctx, c.retries(), c.Webhooks.RedeliverEvents, request)
	return err
}
