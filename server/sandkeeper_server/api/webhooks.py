"""WebhookService."""

import re

from sandkeeper.v1 import webhook_service_pb2 as pb
from sandkeeper_guest.protocol.values import ID_PATTERN
from sandkeeper_server.api import fields
from sandkeeper_server.api.event_messages import event_filter
from sandkeeper_server.api.rpc import Call
from sandkeeper_server.clock import Clock
from sandkeeper_server.errors import InvalidArgument
from sandkeeper_server.events.cursors import Cursors
from sandkeeper_server.events.webhooks.registry import ListedDelivery, WebhookRegistry
from sandkeeper_server.store.deliveries import DeliveryState
from sandkeeper_server.store.webhooks import Webhook

_STATES = {
    DeliveryState.PENDING: pb.DELIVERY_STATE_PENDING,
    DeliveryState.DELIVERED: pb.DELIVERY_STATE_DELIVERED,
    DeliveryState.FAILED: pb.DELIVERY_STATE_FAILED,
}
_STATE_FILTERS = {pb.DELIVERY_STATE_UNSPECIFIED: None} | {number: state for state, number in _STATES.items()}
_WEBHOOK_TOKEN = re.compile(f"after:({ID_PATTERN})")
_DELIVERY_TOKEN = re.compile(r"([0-9]{1,18}):([0-9a-f]{32})")


class WebhookServicer:
    def __init__(self, registry: WebhookRegistry, cursors: Cursors, clock: Clock) -> None:
        self._registry = registry
        self._cursors = cursors
        self._clock = clock

    async def create_webhook(self, request: pb.CreateWebhookRequest, call: Call) -> pb.CreateWebhookResponse:
        webhook, secret = await self._registry.create(
            call.tenant,
            fields.new_identifier("webhook_id", request.webhook_id),
            request.url,
            event_filter(request.event_types, request.labels),
            call.deadline,
        )
        return pb.CreateWebhookResponse(webhook=self._webhook(webhook), secret=secret)

    async def list_webhooks(self, request: pb.ListWebhooksRequest, call: Call) -> pb.ListWebhooksResponse:
        size = fields.page_size("page_size", request.page_size)
        (after,) = _parse_token(_WEBHOOK_TOKEN, request.page_token) or ("",)
        webhooks = await self._registry.list_webhooks(call.tenant, call.deadline)
        remaining = [webhook for webhook in webhooks if webhook.webhook_id > after]
        page = fields.fitting_a_response(map(self._webhook, remaining[:size]))
        token = f"after:{page[-1].webhook_id}" if len(page) < len(remaining) else ""
        return pb.ListWebhooksResponse(webhooks=page, next_page_token=token)

    async def delete_webhook(self, request: pb.DeleteWebhookRequest, call: Call) -> pb.DeleteWebhookResponse:
        webhook_id = fields.identifier("webhook_id", request.webhook_id)
        await self._registry.delete(call.tenant, webhook_id, call.deadline)
        return pb.DeleteWebhookResponse()

    async def rotate_webhook_secret(
        self, request: pb.RotateWebhookSecretRequest, call: Call
    ) -> pb.RotateWebhookSecretResponse:
        webhook_id = fields.identifier("webhook_id", request.webhook_id)
        overlap = fields.seconds("overlap", request.overlap) if request.HasField("overlap") else None
        secret = await self._registry.rotate_secret(call.tenant, webhook_id, overlap, call.deadline)
        return pb.RotateWebhookSecretResponse(secret=secret)

    async def list_webhook_deliveries(
        self, request: pb.ListWebhookDeliveriesRequest, call: Call
    ) -> pb.ListWebhookDeliveriesResponse:
        if request.state not in _STATE_FILTERS:
            raise InvalidArgument("state", f"{request.state} is not a DeliveryState")
        size = fields.page_size("page_size", request.page_size)
        position, webhook_uid = _parse_token(_DELIVERY_TOKEN, request.page_token) or ("0", "")
        found = await self._registry.list_deliveries(
            call.tenant,
            call.deadline,
            webhook_id=fields.optional_identifier("webhook_id", request.webhook_id),
            event_id=fields.optional_identifier("event_id", request.event_id),
            state=_STATE_FILTERS[request.state],
            after=(int(position), webhook_uid),
            count=size + 1,
        )
        response = pb.ListWebhookDeliveriesResponse(deliveries=map(self._delivery, found[:size]))
        if len(found) > size:
            last = found[size - 1].delivery
            response.next_page_token = f"{last.position}:{last.webhook_uid}"
        return response

    async def redeliver_events(
        self, request: pb.RedeliverEventsRequest, call: Call
    ) -> pb.RedeliverEventsResponse:
        webhook_id = fields.identifier("webhook_id", request.webhook_id)
        after = self._cursors.decode(call.tenant, request.cursor)
        await self._registry.redeliver(call.tenant, webhook_id, after, call.deadline)
        return pb.RedeliverEventsResponse()

    def _webhook(self, webhook: Webhook) -> pb.Webhook:
        return pb.Webhook(
            webhook_id=webhook.webhook_id,
            url=self._registry.shown_url(webhook),
            event_types=webhook.event_types,
            labels=webhook.labels,
            create_time=fields.timestamp(webhook.create_time),
            disabled=webhook.disabled,
        )

    def _delivery(self, listed: ListedDelivery) -> pb.WebhookDelivery:
        delivery = listed.delivery
        due = delivery.next_attempt_time
        return pb.WebhookDelivery(
            webhook_id=listed.webhook_id,
            event_id=delivery.event_id,
            state=_STATES[delivery.state],
            attempts=delivery.attempts,
            http_status=delivery.http_status,
            error=delivery.error,
            next_attempt_time=fields.timestamp(None if due is None else max(due, self._clock.now())),
        )


def _parse_token(form: re.Pattern[str], token: str) -> tuple[str, ...]:
    """Empty for an empty token."""
    if not token:
        return ()
    if match := form.fullmatch(token):
        return match.groups()
    raise InvalidArgument("page_token", "not a token from this list; pass next_page_token back unchanged")
