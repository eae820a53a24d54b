"""These modules run actors on their threads, in a proc or in the controller."""
