"""This module refuses the releases of Transformers and TRL that our trainers were not tested with.

They override private methods of those libraries' trainers. In another release, one might no longer
be called, and the training would be wrong without a word.
"""

import importlib.metadata

#: For each package, the oldest and the newest release that work, without their patch numbers.
SUPPORTED = {"transformers": ((5, 23), (5, 27)), "trl": ((1, 21), (1, 21))}


def require_supported(package: str) -> None:
    installed = importlib.metadata.version(package)
    oldest, newest = SUPPORTED[package]
    if not oldest <= tuple(map(int, installed.split(".")[:2])) <= newest:
        wanted = f"{package}>={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}"
        raise ImportError(
            f'this trainer does not work with {package} {installed}: pip install "{wanted}". '
            "parallelize itself takes the models of any release"
        )
