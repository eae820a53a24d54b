"""This package traces a model on the meta device, on rank 0, to learn what planning needs.

`model_analysis` runs all steps, and `results` defines what they find.
"""
