"""The process-wide settings behind `monarch.config`."""
