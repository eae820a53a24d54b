"""This package has helpers for the machines that a job runs on."""
