"""These modules hold the metrics, spans and status that a process reports about itself."""
