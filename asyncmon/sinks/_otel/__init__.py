"""Metrics and spans for OpenTelemetry."""
