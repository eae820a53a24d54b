"""This package implements expert parallelism, in which each rank has some of a layer's experts.

`layers` finds a model's layers of experts. `fused` runs those that keep all experts in one tensor,
as Transformers' do, and `listed` those in a `ModuleList`.
"""
