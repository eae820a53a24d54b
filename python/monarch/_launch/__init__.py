"""This package is the launcher behind `monarch run`. Each node of a run has one."""
