"""Helpers around the machines that a job runs on."""
