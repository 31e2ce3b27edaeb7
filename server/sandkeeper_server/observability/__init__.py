"""Spans, metrics and the server's log."""
