"""This package writes and reads the checkpoints of both `monarch.ft` and `monarch.parallel`.

A checkpoint is a folder with a `manifest`, the tensors in torch's distributed format (`dcp`) and a
pickle of all the rest. The `writer` fills a hidden folder, which `staging` commits atomically: at a
path of the user's, or as the next one in a run's `directory`. A `bucket` does both at a URL. The
`reader` verifies and opens one.
"""
