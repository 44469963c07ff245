"""Prometheus' metrics and the throughput line."""
