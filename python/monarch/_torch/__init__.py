"""This is the only package that uses torch's private API.

Each use has a test in tests/python/torch_api, which is the first thing to run on a new torch.
"""
