"""The trainer's handle and actors in the controller."""
