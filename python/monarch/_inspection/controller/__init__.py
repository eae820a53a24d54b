"""These modules are the parts of inspection that run in the job's controller."""
