"""The pods that `monarch doctor` examines. It only lists them, and waits for none."""

from monarch._runtime.network import key as _key
from monarch.actor._workers import attach_with_key
from monarch.cli._host_targets import HostTarget, at
from monarch.job.kubernetes import KubernetesJob, _job, _pods
from monarch.job.kubernetes._search import Search


def of_job(job: KubernetesJob) -> list[HostTarget]:
    found = []
    with job._api() as api:
        for name, mesh in job._meshes.items():
            search, ready = Search(*job._search(api, mesh)), {}
            next(search._mirror.follow(0), None)
            pods = search._by_rank()
            for rank in range(mesh.hosts):
                pod, label = pods.get(rank), f"{name}[{rank}]"
                try:
                    if pod and _pods.is_ready(pod):
                        ready[label] = _pods.worker_of(pod, mesh.port)
                    else:
                        why = search._why_late(pod) if pod else search._why_absent(rank)
                        found.append(HostTarget(label, why))
                except RuntimeError as error:
                    found.append(HostTarget(label, str(error)))
            key = job._key() if mesh.template else _key.load(None)
            _job._ties.setdefault(job.apply_id, _job._Ties()).workers[name] = [*ready.values()]
            relay = ready and job._relay({name: [each.address for each in ready.values()]})
            via = attach_with_key([relay], [], key) if relay else None
            found += (at(label, worker.address, key, via) for label, worker in ready.items())
    return found
