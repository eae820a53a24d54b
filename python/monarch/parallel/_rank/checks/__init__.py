"""This package checks that splitting a batch over ranks and micro-batches changes no result."""
