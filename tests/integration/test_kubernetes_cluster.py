"""KubernetesJob against Kubernetes' own API server, scheduler and controllers."""

import base64
import json
import os
import re
import signal
import sys
import textwrap
import uuid

import kubernetes_cluster
import pytest
from job_demo import PATIENCE_S, train_through_a_loss, wait_until

pytestmark = pytest.mark.timeout(600)

PREAMBLE = """
import os, socket, sys, time
from monarch.actor import Actor, Restart, SupervisionError, endpoint
from monarch.job import job_load
from monarch.job.kubernetes import ImageSpec, KubeConfig, KubernetesJob

NAMESPACE, CONFIG = os.environ["NAMESPACE"], os.environ["CONFIG"]
IMAGE = ImageSpec("monarch", {"cpu": 1})

class Probe(Actor):
    @endpoint
    def evaluate(self, source):
        return eval(source)

def probe(hosts, **options):
    return hosts.spawn_procs(**options).spawn("probe", Probe)

def ask(probes, source="socket.gethostname()"):
    return probes.evaluate.call(f"(lambda os, socket: {source})"
                                "(__import__('os'), __import__('socket'))").get().values()

def two_hosts(outside=False, **options):
    config = KubeConfig.from_path(CONFIG) if outside else None
    job = KubernetesJob(NAMESPACE, kubeconfig=config, **options)
    job.add_mesh("trainers", 2, image_spec=IMAGE)
    return job
"""

SURVIVE_LOSSES = """
import monarch.actor
monarch.actor.unhandled_fault_hook = lambda failure: print("fault:", failure.report())
probes = probe(job.state().trainers, restart=Restart())
MARK = "os.environ.setdefault('MARK', os.urandom(8).hex())"
for loss in range(losses):
    before = ask(probes, MARK)
    print("ready", loss)
    while True:
        try:
            if ask(probes, MARK) != before:
                break
        except SupervisionError:
            pass
        time.sleep(0.1)
"""


class Script:
    def __init__(self, process, log):
        self.process, self._log = process, log

    text = property(lambda self: self._log.read_text())

    def expect(self, words):
        wait_until(lambda: words in self.text or self.process.poll() is not None)
        assert words in self.text, self.text

    def finish(self, status=0):
        assert self.process.wait(PATIENCE_S) == status, self.text
        return self.text


class Space:
    """One namespace, and a folder for its scripts."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.scripts = cluster, folder, []
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self.env = cluster.env | {"NAMESPACE": self.name, "MONARCH_LIVENESS_TIMEOUT": "5s"}
        self.env["CONFIG"] = str(cluster.folder / "ada.config")
        cluster.open_namespace(self.name)

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("-n", self.name, *arguments, **options)

    def create(self, manifest):
        self.kubectl("create", "-f", "-", input=json.dumps(manifest))

    def get(self, kinds="statefulsets,services,secrets,pods"):
        return json.loads(self.kubectl("get", kinds, "-o", "json"))["items"]

    def pod(self, rank):
        (pod,) = (p for p in self.get("pods") if p["metadata"]["name"].endswith(f"-{rank}"))
        return pod["metadata"]["name"], self.cluster.nodes[pod["spec"]["nodeName"]]

    def start(self, source, outside=False, **env):
        script = self.folder / f"script{len(self.scripts)}.py"
        script.write_text(PREAMBLE + textwrap.dedent(source))
        namespace = self.cluster.laptop if outside else self.cluster.pod
        with script.with_suffix(".log").open("w") as log:
            process = namespace.start(
                [sys.executable, "-u", str(script)],
                self.folder,
                env=self.env | env,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.scripts.append(Script(process, script.with_suffix(".log")))
        return self.scripts[-1]

    def run(self, source, **options):
        return self.start(source, **options).finish()

    def assert_empty(self):
        assert self.get("statefulsets,services,secrets") == []
        wait_until(lambda: not self.get("pods"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with kubernetes_cluster.running(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


@pytest.fixture
def space(cluster, tmp_path):
    space = Space(cluster, tmp_path)
    yield space
    for script in space.scripts:
        script.process.kill()
        script.process.wait()
    cluster.network.heal()
    for name in cluster.nodes:
        if cluster.processes[name].poll() is not None:
            cluster.start_node(name)
    space.kubectl("delete", "statefulsets,pods", "--all", "--force", "--grace-period=0")
    wait_until(lambda: not space.get("pods"))


def test_the_demo_trains_through_the_loss_of_a_pod(space):
    def lose_a_host():
        space.kubectl("delete", "pod", space.pod(1)[0], "--force", "--grace-period=0")

    source = PREAMBLE + "job = two_hosts()"
    train_through_a_loss(space.cluster.pod, space.folder, source, lose_a_host, space.env)
    space.run("job_load().kill()")
    space.assert_empty()


def test_a_job_outlives_its_script_keeps_its_key_and_ends_when_killed(space):
    first = space.run("""
        probes = probe(two_hosts().state().trainers)
        names = ask(probes)
        assert len(set(ask(probes, f"socket.gethostbyname({names[0]!r})"))) == 1
        assert min(ask(probes, "os.statvfs('/dev/shm').f_blocks * 4096")) > 64 << 20
        print(names)
    """)
    (secret,) = space.get("secrets")
    key = base64.b64decode(secret["data"]["key"]).decode()
    log = space.kubectl("logs", space.pod(0)[0])
    assert len(log.splitlines()) == 1 and "listening on" in log
    assert key not in first + log + json.dumps(space.get("statefulsets,pods,events"))
    second = space.run("""
        job = two_hosts()
        print(ask(probe(job.state().trainers)))
        job.kill()
    """)
    assert second.splitlines() == first.splitlines()[-1:]
    space.assert_empty()


def test_another_job_with_the_same_mesh_name_leaves_the_first_alone(space):
    space.run("two_hosts().state()")
    before = {each["metadata"]["uid"] for each in space.get()}
    output = space.run("""
        job = KubernetesJob(NAMESPACE)
        job.add_mesh("trainers", 1, image_spec=IMAGE)
        assert len(ask(probe(job.state().trainers))) == 1
        job.kill()
    """)
    assert "left running" in output
    wait_until(lambda: {each["metadata"]["uid"] for each in space.get()} == before)
    assert "made" not in space.run("ask(probe(two_hosts().state().trainers))")


@pytest.mark.skipif(os.geteuid() != 0, reason="a user namespace has only one user")
@pytest.mark.parametrize("volumes", [[], [{"name": "data", "csi": {"driver": "disk"}}]])
def test_a_user_other_than_root_can_read_the_key(space, volumes):
    """It runs no worker, because that user may not be able to read this interpreter."""
    worker = {"image": "monarch", "command": ["sh", "-c", "id -u; wc -c <$MONARCH_KEY_FILE"]}
    pod = {"containers": [worker], "volumes": volumes, "securityContext": {"runAsUser": 1000}}
    script = space.start(f"""
        job = KubernetesJob(NAMESPACE)
        job.add_mesh("m" * 63, 1, pod_template={{"spec": {pod}}})
        job.state()
    """)
    script.expect("\n  1000\n  64\n")


@pytest.mark.parametrize(
    ("worker", "reason"),
    [
        ({"resources": {"limits": {"nvidia.com/gpu": 8}}}, "Unschedulable: 0/3 nodes"),
        ({"image": "absent"}, "ImagePullBackOff: no such image"),
        ({"command": ["python", "-m", "absent"]}, "status 1 (Error)\n  /"),
        ({"resources": {"requests": {"cpu": 3}}}, "exceeded quota: small"),
    ],
    ids=["no room", "no image", "crashes", "quota"],
)
def test_a_wait_shows_its_reason_and_ctrl_c_leaves_nothing(space, worker, reason):
    if "quota" in reason:
        space.kubectl("create", "quota", "small", "--hard=requests.cpu=1")
    script = space.start(f"""
        job = KubernetesJob(NAMESPACE)
        worker = {{"image": "monarch"}} | {worker}
        job.add_mesh("trainers", 1, pod_template={{"spec": {{"containers": [worker]}}}})
        job.state()
    """)
    script.expect(reason)
    script.process.send_signal(signal.SIGINT)
    script.finish(-signal.SIGINT)
    space.assert_empty()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("image_spec=ImageSpec('absent')", "gave up after 1 s (see timeout)"),
        ("image_spec=IMAGE, labels={'team': 'no namespaces'}", 'Invalid value: "no namespaces"'),
        ("pod_template={'spec': {'containers': [{'imag': 'x'}]}}", "unknown field"),
    ],
    ids=["late", "refused", "misspelt"],
)
def test_a_failed_start_leaves_nothing(space, second, message):
    source = f"job = two_hosts(timeout=1); job.add_mesh('second', 1, {second}); job.state()"
    assert message in space.start(source).finish(1)
    space.assert_empty()


def test_a_wait_outlasts_a_restart_of_the_api_server(space):
    cluster = space.cluster
    cluster.kubectl("cordon", *cluster.nodes)
    script = space.start("""
        from monarch.job.kubernetes import _api
        _api._PAGE_ITEMS = 1
        assert len(ask(probe(two_hosts().state().trainers))) == 2
    """)
    script.expect("Unschedulable")
    cluster.stop("kube-apiserver")
    script.expect("asking again")
    cluster.start_api_server()
    cluster.kubectl("uncordon", *cluster.nodes)
    script.finish()


def test_each_kind_of_loss_is_made_good(space):
    script = space.start("job, losses = two_hosts(), 4" + SURVIVE_LOSSES)
    script.expect("ready 0")
    space.kubectl("delete", "pod", space.pod(0)[0], "--wait=false")

    script.expect("ready 1")
    listener = space.pod(1)[1].run("ss", "-Htnlp", "sport = :26600")
    os.kill(int(re.search(r"pid=(\d+)", listener)[1]), signal.SIGKILL)

    script.expect("ready 2")
    space.cluster.network.partition([space.pod(1)[1]])
    script.expect("Kubernetes has yet to notice")
    space.cluster.network.heal()

    script.expect("ready 3")
    name, node = space.pod(0)
    node.kill()
    assert f"removing pod {name}, which is stuck on the node {node.name}" in script.finish()
    assert space.pod(0)[1] != node


def test_a_script_outside_goes_through_one_port_forward_that_ends_with_it(space):
    laptop = space.cluster.laptop
    script = space.start("job, losses = two_hosts(True), 2" + SURVIVE_LOSSES, outside=True)
    script.expect("ready 0")
    assert {address for address, _ in laptop.connections()} == {space.cluster.master.address}
    space.kubectl("delete", "pod", space.pod(1)[0], "--wait=false")
    script.expect("ready 1")
    space.kubectl("delete", "pod", space.pod(0)[0], "--wait=false")
    script.expect("The job still runs: start the script again")
    script.process.kill()
    wait_until(lambda: not laptop.pids(), timeout=10)

    script = space.start(
        """
        import ctypes
        job = two_hosts(True)
        probes = probe(job.state().trainers)
        ask(probes)
        ctypes.PyDLL(None).sleep(7)  # with the GIL, for longer than liveness_timeout
        assert ask(probes, "bytes(5_000_000)") == [bytes(5_000_000)] * 2
        """,
        outside=True,
    )
    assert "made" not in script.finish()
    wait_until(lambda: not laptop.pids(), timeout=10)


def test_a_configuration_is_not_saved_and_is_found_again(space):
    space.run(
        """
        import kubernetes
        config = kubernetes.client.Configuration()
        kubernetes.config.load_kube_config(CONFIG, client_configuration=config)
        job = KubernetesJob(NAMESPACE, kubeconfig=KubeConfig.from_config(config))
        job.add_mesh("trainers", 1, image_spec=IMAGE)
        ask(probe(job.state().trainers))
        """,
        outside=True,
    )
    token = (space.cluster.folder / "ada.token").read_bytes()
    assert token not in (space.folder / ".monarch/job_state.pkl").read_bytes()
    assert "set KUBECONFIG" in space.start("job_load().kill()", outside=True).finish(1)
    source = "job = job_load(); ask(probe(job.state().trainers)); job.kill()"
    assert space.run(source, outside=True, KUBECONFIG=space.env["CONFIG"]) == ""
    space.assert_empty()


def add_existing_pod(space):
    key = space.cluster.folder / "key"
    key.touch(0o600)
    key.write_text(os.urandom(32).hex())
    space.kubectl("create", "secret", "generic", "mine", f"--from-file={key}")
    worker = {
        "name": "worker",
        "image": "monarch",
        "command": ["monarch", "worker", "--address=tcp://0.0.0.0:7001", "--key-file=/run/k/key"],
        "env": [{"name": "MONARCH_PORT", "value": "7001"}],
        "readinessProbe": {"tcpSocket": {"port": 7001}},
        "volumeMounts": [{"name": "key", "mountPath": "/run/k"}],
    }
    volume = {"name": "key", "secret": {"secretName": "mine", "defaultMode": 0o400}}
    metadata = {"name": "mine-9", "labels": {"app": "mine", "rank": "0"}}
    spec = {"containers": [worker], "volumes": [volume]}
    space.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    wait_until(lambda: "podIP" in space.get("pods")[0]["status"])


@pytest.mark.parametrize("outside", [False, True])
def test_existing_pods_and_own_ones_share_a_job(space, outside):
    add_existing_pod(space)
    space.run(
        f"""
        class Asker(Actor):
            @endpoint
            def ask(self, probes):
                return ask(probes)

        job = two_hosts({outside})
        job.add_mesh("old", 1, label_selector="app=mine", pod_rank_label="rank")
        state = job.state()
        askers = state.trainers.spawn_procs().spawn("askers", Asker)
        assert askers.ask.call(probe(state.old)).get().values() == [["mine-9"]] * 2
        job.kill()
        """,
        outside=outside,
    )
    wait_until(lambda: [each["metadata"]["name"] for each in space.get()] == ["mine", "mine-9"])


def test_attach_to_takes_the_place_of_the_port_forward(space):
    space.run("two_hosts(True).state()", outside=True)
    node, laptop = space.pod(1)[1], space.cluster.laptop
    laptop.run("ip", "route", "del", "unreachable", node.address)
    try:
        script = space.start(
            f"""
            job = two_hosts(True, attach_to="tcp://{node.address}:26600")
            print("hosts:", len(set(ask(probe(job.state().trainers)))))
            time.sleep(600)
            """,
            outside=True,
        )
        script.expect("hosts: 2")
        assert laptop.connections() == [(node.address, 26600)]
    finally:
        laptop.run("ip", "route", "add", "unreachable", node.address)


def test_a_monarch_mesh_is_made_where_that_resource_is_installed(space):
    names = {"kind": "MonarchMesh", "plural": "monarchmeshes"}
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}]
    group, definition = "monarch.pytorch.org", "monarchmeshes.monarch.pytorch.org"
    spec = {"group": group, "scope": "Namespaced", "names": names, "versions": versions}
    kind = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    space.create(kind | {"metadata": {"name": definition}, "spec": spec})
    try:
        space.kubectl("wait", "--for=condition=Established", f"crd/{definition}")
        script = space.start("job = two_hosts(); ask(probe(job.state().trainers)); job.kill()")
        script.expect("If its operator does not run")
        (mesh,) = space.get("monarchmeshes")
        assert space.get("statefulsets,services") == [] and mesh["spec"]["port"] == 26600

        # The operator's part.
        name, template = mesh["metadata"]["name"], mesh["spec"]["podTemplate"]
        labels = {"app.kubernetes.io/name": "monarch-worker", f"{group}/mesh-name": name}
        template["metadata"]["labels"] = labels
        spec = {"replicas": mesh["spec"]["replicas"], "selector": {"matchLabels": labels}}
        kind = {"apiVersion": "apps/v1", "kind": "StatefulSet"}
        space.create(kind | {"metadata": {"name": name}, "spec": spec | {"template": template}})
        script.finish()
        assert space.get("monarchmeshes,secrets") == []
    finally:
        space.kubectl("delete", "crd", definition)


def test_the_api_server_accepts_each_cloud_recipe(space):
    page = (kubernetes_cluster.ROOT / "docs/kubernetes.md").read_text()
    recipes = re.findall(r"```python\n(.*?)```", page.partition("## Clouds")[2], re.DOTALL)
    for recipe in recipes:
        space.run(recipe.replace('"research"', "NAMESPACE") + "job.apply()")
    wait_until(lambda: len(space.get("pods")) == 2 * len(recipes) == 6)
