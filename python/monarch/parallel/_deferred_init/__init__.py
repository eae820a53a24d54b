"""This package implements deferred initialisation, so that no process needs a whole model's memory.

`recorder` runs the user's code on the meta device, `replay` computes any of its values later, and
`deferred_model` builds a model in that way.
"""
