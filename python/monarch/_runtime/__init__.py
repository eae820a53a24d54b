"""The Python side of the native runtime, which the controller and every proc have one of."""
