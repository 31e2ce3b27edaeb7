"""Webhooks: their registry, and the delivery of events to them."""
