"""This package holds the process-wide settings behind `monarch.config`."""
