"""The main thread of a proc, and of the template that procs are forked from."""
