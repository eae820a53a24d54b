"""This package is the Python side of the native runtime, in the controller and in every proc."""
