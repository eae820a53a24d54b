"""This package inspects and instruments an unmodified model. Its code may run in any process."""
