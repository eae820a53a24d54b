"""This package looks inside a running job, for the `monarch` command and the dashboard."""
