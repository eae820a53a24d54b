"""This package measures a cluster, asks the native planner for a plan, and maps that to ranks."""
