"""The parts of inspection that run in the job's controller."""
