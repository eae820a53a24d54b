"""The job's key, and the addresses and links of other hosts."""
