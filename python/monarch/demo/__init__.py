"""This package is the program that `monarch demo` runs. Start reading at `controller.py`."""
