"""The actor API has these switches, which are assigned. The others are in `monarch.config`."""

#: Whether each log record's message starts with `[actor=<path>]`.
prefix_python_logs_with_actor = True
