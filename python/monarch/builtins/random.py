"""These remote functions seed, read and set torch's generators on the procs of the active mesh."""

import torch

from monarch.tensor_engine import remote


def _seed(seed: int, process_idx: int = 0) -> None:
    torch.manual_seed(int(seed) + int(process_idx))


#: With `process_idx=procs.rank_tensor(...)`, each proc draws its own numbers.
set_manual_seed_remote = remote(_seed, propagate="inspect")
seed_remote = remote("torch.seed", propagate="inspect")
get_rng_state_remote = remote("torch.get_rng_state")
set_rng_state_remote = remote("torch.set_rng_state", propagate="inspect")
