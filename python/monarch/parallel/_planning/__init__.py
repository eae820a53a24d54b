"""Measures a cluster, and asks the native planner for a plan."""
