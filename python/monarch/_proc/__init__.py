"""These modules run on the main thread of a proc, and of the template that forks procs."""
