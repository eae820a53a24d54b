"""These modules deal with other hosts: their addresses, their replacement and the job's key."""
