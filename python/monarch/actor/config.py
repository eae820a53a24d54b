"""Switches for the actor API, set by assignment. The runtime's are in `monarch.config`."""

#: Starts each log record's message with `[actor=<path>]`.
prefix_python_logs_with_actor = True
