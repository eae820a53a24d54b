"""This package forms process groups that need no default group, through a store in an actor."""
