"""This package reads a user's `DataLoader` so that a step's samples depend on no plan or failure.

For a plain loader, `sampling` computes the samples at any position. A stream or a sampler gives its
batches only one after another, and is read as a `batch_sequence`.
"""
