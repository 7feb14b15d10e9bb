"""Read-only questions about workflows, queues and workers."""
