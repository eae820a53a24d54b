"""Asks a job's hosts about their state, and diagnoses the answers."""
