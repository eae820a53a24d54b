"""This workload kills the ranks of a trainer with one sharded copy on several hosts."""

from monarch.actor import attach_to_workers

import clusters
from monarch_hosts import address, start_workers
from namespaces import Network
from one_copy import lost_to_kills
from sampling import Samples


def kills_on_hosts(network: Network) -> dict[str, dict[str, Samples]]:
    hosts = attach_to_workers(workers=[*map(address, network.hosts)])
    return {"ours": {f"kills_on_hosts-{len(hosts)}": lost_to_kills(hosts)}}


if __name__ == "__main__":
    clusters.main(globals(), start_workers)
