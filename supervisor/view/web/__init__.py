"""The read-only page, /metrics and /healthz."""
