"""Small parts that every layer uses. They need only the standard library."""
