"""The code that runs in each rank of a replica."""
