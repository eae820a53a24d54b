"""This package has what Hugging Face's `Trainer` uses in the place of a model and an optimizer.

It runs in the controller, apart from the functions that take an engine, which run on the ranks.
"""
