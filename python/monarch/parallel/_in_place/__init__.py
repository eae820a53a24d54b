"""`split`, which splits a model that every rank of the user's own loop already has."""
