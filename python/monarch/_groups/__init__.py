"""Forms process groups that need no default group, through a store that an actor serves."""
