"""This package runs commands and shells on hosts."""
