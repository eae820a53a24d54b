"""This package has the code that runs in each rank of a replica."""
