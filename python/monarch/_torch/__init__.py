"""The only package that uses torch's private API. Each use has a test."""
