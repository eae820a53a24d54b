"""These modules run only in the controller, which is the process of the user's script."""
