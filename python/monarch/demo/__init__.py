"""What `monarch demo` runs. Start reading at `controller.py`."""
