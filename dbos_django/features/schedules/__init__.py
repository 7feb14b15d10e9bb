"""Schedules: starting a workflow at the times that a cron expression names."""
