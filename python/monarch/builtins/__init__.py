"""This package has remote functions that most programs need."""
