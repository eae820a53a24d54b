"""These functions give the destination for a place, whether it is a folder or a URL."""

from monarch._training.checkpoint.bucket import BucketDirectory, BucketPath
from monarch._training.checkpoint.directory import CheckpointDirectory
from monarch._training.checkpoint.paths import Location, UrlPath
from monarch._training.checkpoint.staging import CheckpointPath, Destination

#: A run's `checkpoint_dir`.
RunDirectory = CheckpointDirectory | BucketDirectory


def run_directory(path: Location, run_id: str, keep: int | None = None) -> RunDirectory:
    if isinstance(path, UrlPath):
        return BucketDirectory(path, run_id, keep)
    return CheckpointDirectory(path, run_id, keep)


def destination_at(path: Location) -> Destination:
    return BucketPath(path) if isinstance(path, UrlPath) else CheckpointPath(path)
