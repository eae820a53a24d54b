"""This package implements tensor parallelism, which splits a layer's matrices over several ranks.

`tensor` defines a split tensor, and `rules` the functions that can work on its shards. `search`
chooses the weights to split. `apply` makes a block compute with them, and `compile` compiles it.
The same tensors and rules serve sequence parallelism, and in `context` context parallelism.
"""

from monarch.parallel._tensor_parallel import rules  # noqa: F401, the import registers them
