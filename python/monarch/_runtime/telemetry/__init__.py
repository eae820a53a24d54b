"""The metrics, spans and status that a process reports about itself."""
