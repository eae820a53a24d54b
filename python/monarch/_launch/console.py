"""This module prints the launcher's own lines for the user."""

from monarch._base.say import say as say_with_prefix


def say(text: str) -> None:
    say_with_prefix(text, prefix="monarch run")
