"""Kubernetes' real control plane in a network namespace, with nodes and a laptop in others."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
from pathlib import Path

import conda_forge
from job_demo import namespaces, wait_until

ROOT = Path(__file__).resolve().parents[2]
PREFIX = ROOT / "build" / "kubernetes"
PACKAGES = "kubernetes-server=1.34", "kubernetes-client=1.34", "etcd"
NODES = 3
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


def install():
    conda_forge.install(PREFIX, "kube-apiserver", *PACKAGES)


class Cluster:
    """The user `ada` has only the role of docs/kubernetes.md, in each namespace that is opened."""

    def __init__(self, network, folder):
        self.network, self.folder, self.master = network, folder, network.controller
        self.laptop, *nodes = network.hosts
        self.nodes = {node.name: node for node in nodes}
        self.server = f"https://{self.master.address}:6443"
        self.env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        self.env |= {"HOME": str(folder), "MONARCH_KEY_FILE": str(folder / "key")}
        self.env.pop("KUBECONFIG", None)
        self.processes = {}

    def start(self):
        users = {"admin": "system:masters", "ada": "users"}
        for user, group in users.items():
            self._add_user(user, group)
        self.master.run("openssl", "genrsa", "-out", f"{self.folder}/sa.key", "2048")
        for node in self.nodes.values():
            self.laptop.run("ip", "route", "add", "unreachable", node.address)
        self._run("etcd", "--data-dir=etcd", "--unsafe-no-fsync")
        self.start_api_server()
        common = "--kubeconfig=admin.config", "--leader-elect=false", "--secure-port=0"
        self._run("kube-scheduler", *common)
        controllers = "statefulset,garbagecollector,resourcequota,serviceaccount,nodelifecycle"
        noticing = "--node-monitor-period=1s", "--node-monitor-grace-period=15s"
        self._run("kube-controller-manager", *common, f"--controllers={controllers}", *noticing)
        for name in self.nodes:
            self.start_node(name)

    def _add_user(self, user, group):
        (self.folder / f"{user}.token").write_text(token := secrets.token_hex(16))
        with (self.folder / "tokens.csv").open("a") as tokens:
            print(token, user, user, group, sep=",", file=tokens)
        cluster = {"server": self.server, "certificate-authority": "certs/apiserver.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        (self.folder / f"{user}.config").write_text(json.dumps(config))

    def _run(self, program, *arguments):
        self._spawn(program, self.master, [f"{PREFIX}/bin/{program}", *arguments])

    def _spawn(self, name, namespace, command):
        with (self.folder / f"{name}.log").open("a") as log:
            process = namespace.start(command, self.folder, env=self.env, stdout=log, stderr=log)
        self.processes[name] = process

    def start_api_server(self):
        self._run(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--cert-dir=certs",
            f"--advertise-address={self.master.address}",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.78.0.0/24",
            "--service-account-key-file=sa.key",
            "--service-account-signing-key-file=sa.key",
            "--service-account-issuer=https://localhost",
            "--kubelet-preferred-address-types=InternalIP",
        )
        wait_until(lambda: self.kubectl("get", "--raw=/readyz", check=False) == "ok")

    def stop(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def start_node(self, name):
        kubelet = [sys.executable, str(Path(__file__).with_name("kubernetes_kubelet.py"))]
        node = self.nodes[name]
        self._spawn(name, node, [*kubelet, str(self.folder), self.server, name, node.address])

        def is_usable():
            text = self.kubectl("get", "node", name, "-o", "json", check=False)
            return text and '"NodeStatusUnknown"' not in text and '"taints"' not in text

        wait_until(is_usable)

    def kubectl(self, *arguments, input="", check=True):
        command = [f"{PREFIX}/bin/kubectl", "--kubeconfig=admin.config", *arguments]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self.master.start(command, self.folder, env=self.env, text=True, **pipes)
        output, errors = process.communicate(input)
        assert not (check and process.returncode), errors
        return output

    def open_namespace(self, name):
        self.kubectl("create", "namespace", name)
        (role,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)
        self.kubectl("-n", name, "create", "-f", "-", input=role)
        self.kubectl("-n", name, "create", "rolebinding", "ada", "--role=monarch", "--user=ada")

    @property
    def pod(self):
        """A namespace that reaches the pods, and has what a pod has of a service account."""
        return _PodSeat(self)


class _PodSeat:
    def __init__(self, cluster):
        self._cluster = cluster

    def start(self, command, cwd, env, **options):
        master, folder = self._cluster.master, self._cluster.folder
        script = (
            f"mount -t tmpfs tmpfs /run && mkdir -p {ACCOUNT} && "
            f"cp {folder}/ada.token {ACCOUNT}/token && "
            f'cp {folder}/certs/apiserver.crt {ACCOUNT}/ca.crt && exec "$@"'
        )
        env = env | {"KUBERNETES_SERVICE_HOST": master.address, "KUBERNETES_SERVICE_PORT": "6443"}
        command = ["unshare", "--mount", "sh", "-c", script, "sh", *command]
        return master.start(command, cwd, env=env, **options)


@contextlib.contextmanager
def running(folder):
    install()
    with namespaces.network(hosts=NODES + 1) as network:
        cluster = Cluster(network, folder)
        try:
            cluster.start()
            yield cluster
        finally:
            for name in cluster.processes:
                cluster.stop(name)
