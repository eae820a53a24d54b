"""This package asks a running job's hosts about their state, and diagnoses the answers."""
