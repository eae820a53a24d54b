"""This package runs on each proc of a mesh, and executes the controller's instructions.

`worker` has the actor that does so. A module that has the name of one in `_controller` holds the
tasks that the latter issues.
"""
