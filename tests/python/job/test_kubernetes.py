"""These tests check KubernetesJob's arguments, manifests and requests against a fake server."""

import base64
import json
import re
import threading
from collections import defaultdict, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlparse

import kubernetes
import pytest

from monarch.config import configured
from monarch.job import job_loads
from monarch.job.kubernetes import ImageSpec, KubeConfig, KubernetesJob, _api, _config, _search

IMAGE = ImageSpec("registry.test/worker:1", {"nvidia.com/gpu": 8})
TOKEN = "a-token-of-the-cluster"
DROP = object()


def pod(rank, *, uid="first", ready=True, ip=None, restarts=0, **status):
    labels = {"apps.kubernetes.io/pod-index": str(rank)}
    conditions = [{"type": kind, "status": str(ready)} for kind in ("Ready", "ContainersReady")]
    return {
        "metadata": {"name": f"p-{rank}", "uid": uid, "labels": labels, "resourceVersion": "7"},
        "spec": {"containers": [{"name": "worker"}]},
        "status": {
            "podIP": ip or f"127.0.0.{rank + 1}",
            "conditions": conditions,
            "containerStatuses": [{"name": "worker", "restartCount": restarts}],
        }
        | status,
    }


def page(*items, **metadata):
    return {"items": items, "metadata": {"resourceVersion": "1"} | metadata}


class Server(ThreadingHTTPServer):
    """An answer is an object, a list of events, a status with its message, or DROP."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers, self.requests = defaultdict(deque), []

    def script(self, request, *answers):
        self.answers[request].extend(answers)

    def seen(self, request):
        return [details for name, details in self.requests if name == request]

    def deleted(self):
        return [name.split()[1] for name, _ in self.requests if name.startswith("DELETE")]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        url = urlparse(self.path)
        query, kind = dict(parse_qsl(url.query)), url.path.partition("/ns/")[2].split("/")[0]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        verb = "LIST" if query.get("limit", "1") != "1" else self.command
        name = f"{'WATCH' if 'watch' in query else verb} {kind}"
        self.server.requests.append((name, body or query))
        usual = {"GET monarchmeshes": (404, "not found"), "WATCH pods": []}.get(name, page())
        answer = (self.server.answers[name] or deque([usual])).popleft()
        answer = answer(body) if callable(answer) else answer
        if answer is DROP:
            return
        status, answer = answer if isinstance(answer, tuple) else (200, answer)
        self.send_response(status if self.headers["Authorization"] == f"Bearer {TOKEN}" else 401)
        self.end_headers()
        for each in answer if isinstance(answer, list) else [answer]:
            self.wfile.write(json.dumps(each if status == 200 else {"message": each}).encode())
            self.wfile.write(b"\n")

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def config_file(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    urls = {"here": server.url, "other": f"{server.url}/other"}
    config = {
        "clusters": [{"name": name, "cluster": {"server": url}} for name, url in urls.items()],
        "users": [{"name": "ada", "user": {"token": TOKEN}}],
        "contexts": [{"name": n, "context": {"cluster": n, "user": "ada"}} for n in urls],
        "current-context": "here",
    }
    (tmp_path / "config").write_text(json.dumps(config))
    return tmp_path / "config"


@pytest.fixture
def new_job(config_file):
    def make(hosts=1, timeout=10, name="trainers", **mesh):
        job = KubernetesJob("ns", timeout, KubeConfig.from_path(config_file))
        job.add_mesh(name, hosts, **mesh)
        return job

    return make


def addresses(job):
    job.apply()
    return job._addresses()["trainers"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"name": name}, "lower-case") for name in ("", "A", "a-b", "1a", "a" * 64, "a\n", 7)),
        ({"hosts": 0}, "whole number"),
        ({"port": 70000}, "1 to 65535"),
        ({"image_spec": IMAGE, "pod_template": {}}, "mutually exclusive"),
        ({"image_spec": IMAGE, "label_selector": "a=b"}, "existing pods"),
        ({"pod_template": {}, "pod_rank_label": "rank"}, "existing pods"),
        ({"labels": {"a": "b"}}, "need image_spec"),
        ({"annotations": {"a": "b"}}, "need image_spec"),
        ({"image_spec": "worker:1"}, "takes an ImageSpec"),
        ({"image_spec": ImageSpec("")}, "not the name of an image"),
        ({"image_spec": IMAGE, "labels": {"a": 1}}, "labels are text"),
        ({"image_spec": IMAGE, "labels": {"monarch-cpp/job": "x"}}, "the job sets it"),
        ({"pod_template": {"containers": []}}, "first container"),
        ({"pod_template": object()}, "first container"),
        (
            {"pod_template": {"spec": {"containers": [{"env": [{"name": "MONARCH_KEY_FILE"}]}]}}},
            "key of its own",
        ),
    ],
)
def test_a_bad_mesh_is_refused_with_its_cause(new_job, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        new_job(**arguments)


def test_a_bad_job_is_refused_before_any_request(new_job, server, config_file):
    with pytest.raises(ValueError, match="namespace"):
        KubernetesJob("../other")
    with pytest.raises(TypeError, match="from_path"):
        KubernetesJob("ns", kubeconfig=str(config_file))
    with pytest.raises(ValueError, match="add_mesh"):
        KubernetesJob("ns").apply()
    with pytest.raises(RuntimeError, match="client script"):
        new_job().apply("train.py")
    job = KubernetesJob("ns", attach_to="tcp://127.0.0.1:1")
    job.add_mesh("own", 1, image_spec=IMAGE)
    with pytest.raises(RuntimeError, match=r"not in a pod.*KubeConfig\.from_path"):
        job.apply()
    job.add_mesh("old", 1)
    with pytest.raises(ValueError, match="another key"):
        job.apply()
    assert server.requests == []


def test_a_bad_kubeconfig_is_named_and_not_quoted(config_file):
    with pytest.raises(FileNotFoundError, match="absent"):
        KubeConfig.from_path("absent")
    with pytest.raises(ValueError, match="no context 'third'"):
        KubeConfig.from_path(config_file, "third")
    config_file.write_text(f"token: [{TOKEN}")
    with pytest.raises(ValueError, match="not a valid kubeconfig") as caught:
        KubeConfig.from_path(config_file)
    assert TOKEN not in str(caught.value)


def test_without_the_client_the_error_names_the_extra(run_script):
    result = run_script("""
        import sys
        sys.modules["kubernetes"] = None
        from monarch.job.kubernetes import KubernetesJob
        KubernetesJob("ns")
    """)
    assert 'pip install "monarch-cpp[kubernetes]"' in result.stderr


def test_an_image_gets_what_a_worker_needs(new_job, server):
    note = {"note": '$(HOME) "; {{x}}\n'}
    with configured(preemption_grace="90s"):
        new_job(3, image_spec=IMAGE, port=7000, labels={"queue": "a"}, annotations=note).apply()
    (secret,), (service,) = server.seen("POST secrets"), server.seen("POST services")
    (made,) = server.seen("POST statefulsets")
    template = made["spec"]["template"]
    (worker,) = template["spec"]["containers"]
    assert made["spec"]["replicas"] == 3 and service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    for metadata in made["metadata"], template["metadata"]:
        assert metadata["labels"]["queue"] == "a" and metadata["annotations"] == note
    assert worker["resources"] == {key: {"nvidia.com/gpu": "8"} for key in ("requests", "limits")}
    assert worker["readinessProbe"]["tcpSocket"] == {"port": 7000}
    assert template["spec"]["terminationGracePeriodSeconds"] == 95
    assert "$" not in json.dumps(worker)
    encoded = secret["data"]["key"]
    assert not re.search(f"{encoded}|{base64.b64decode(encoded).decode()}", json.dumps(made))


def test_a_template_keeps_what_it_sets_and_is_not_changed(new_job, server):
    models = kubernetes.client
    worker = models.V1Container(
        name="mine",
        command=["start", "$(MONARCH_PORT)"],
        env=[models.V1EnvVar(name="MONARCH_PORT", value="7001")],
        volume_mounts=[models.V1VolumeMount(name="own", mount_path="/dev/shm")],
    )
    spec = models.V1PodSpec(containers=[worker], termination_grace_period_seconds=7)
    new_job(pod_template=models.V1PodTemplateSpec(spec=spec)).apply()
    made = server.seen("POST statefulsets")[0]["spec"]["template"]["spec"]
    (container,) = made["containers"]
    assert made["terminationGracePeriodSeconds"] == 7 and container["command"] == worker.command
    assert container["readinessProbe"]["tcpSocket"] == {"port": 7001}
    assert [mount["name"] for mount in container["volumeMounts"]] == ["own", "monarch-key"]
    assert len(worker.env) == 1


def test_long_names_stay_apart_and_short_enough(new_job, server):
    for job in (new_job(name="a" * 63, image_spec=IMAGE) for _ in range(2)):
        job.add_mesh("a" * 62, 1, image_spec=IMAGE)
        job.apply()
    names = {made["metadata"]["name"] for made in server.seen("POST statefulsets")}
    assert len(names) == 4 and max(map(len, names)) <= 52


def test_a_refusal_undoes_what_was_made(new_job, server):
    server.script("POST statefulsets", (403, "no StatefulSets for you"))
    job = new_job(image_spec=IMAGE)
    with pytest.raises(RuntimeError, match="no StatefulSets for you"):
        job.state()
    assert server.deleted() == ["services", "secrets"] and not job.active


def test_a_refusal_that_quotes_the_key_is_shown_without_it(new_job, server):
    server.script("POST secrets", lambda body: (400, f"denied: {body['data']}"))
    with pytest.raises(RuntimeError, match=r"denied: \{'key': '\(the key\)'\}"):
        new_job(image_spec=IMAGE).apply()


def test_an_object_whose_answer_was_lost_is_still_the_jobs(new_job, server):
    server.script("POST statefulsets", DROP, (429, "slow down"), (409, "exists"))
    job = new_job(image_spec=IMAGE)
    job.apply()
    job.kill()
    assert server.deleted() == ["statefulsets", "services", "secrets"]


def test_a_kill_that_fails_says_what_is_left_and_can_be_repeated(new_job, server, capsys):
    job = new_job(image_spec=IMAGE)
    job.apply()
    server.script("DELETE services", (403, "forbidden"))
    with pytest.raises(RuntimeError, match="forbidden"):
        job.kill()
    assert re.search(r"kubectl -n ns delete services/\S+\n", capsys.readouterr().err)
    job.kill()
    assert server.deleted() == ["statefulsets", "services", "secrets", "services"]


def test_existing_pods_are_never_deleted(new_job, server):
    server.script("LIST pods", page(pod(0)))
    job = new_job()
    addresses(job)
    assert server.seen("LIST pods")[0]["labelSelector"] == (
        "app.kubernetes.io/name=monarch-worker,monarch.pytorch.org/mesh-name=trainers,"
        "!monarch-cpp/job"
    )
    with pytest.raises(NotImplementedError, match="leaves running"):
        job.kill()
    assert not server.deleted() and not job.active


def test_pages_are_joined_and_pods_are_put_in_order(new_job, server):
    first = pod(0, ip="fd00::7")
    first["spec"]["containers"][0]["env"] = [{"name": "MONARCH_PORT", "value": "7000"}]
    more = {"continue": "more"}
    expired = page(pod(1, ip="127.0.0.9"), **more), (410, "expired")
    server.script("LIST pods", *expired, page(pod(1), pod(5), **more), page(first))
    assert addresses(new_job(2)) == ["tcp://[fd00::7]:7000", "tcp://127.0.0.2:26600"]
    assert [each.get("continue") for each in server.seen("LIST pods")] == [None, "more"] * 2


def test_a_watch_resumes_after_a_drop_and_lists_again_when_too_old(new_job, server):
    bookmark = {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "9"}}}
    too_old = {"type": "ERROR", "object": {"code": 410, "message": "too old"}}
    added = [{"type": "ADDED", "object": pod(rank)} for rank in (0, 1)]
    deleted = {"type": "DELETED", "object": pod(0)}
    moved = {"type": "ADDED", "object": pod(0, ip="127.0.0.9")}
    server.script("LIST pods", page(), page(pod(0), resourceVersion="20"))
    server.script("WATCH pods", added[:1], DROP, [bookmark], [too_old], [deleted, added[1], moved])
    assert addresses(new_job(2)) == ["tcp://127.0.0.9:26600", "tcp://127.0.0.2:26600"]
    versions = [each["resourceVersion"] for each in server.seen("WATCH pods")]
    assert versions == ["1", "7", "7", "9", "20"]


def test_a_refusal_ends_a_wait_unless_the_server_has_just_been_away(new_job, server):
    server.script("WATCH pods", DROP, (403, "starting"), [{"type": "ADDED", "object": pod(0)}])
    assert addresses(new_job()) == ["tcp://127.0.0.1:26600"]
    server.script("WATCH pods", (403, "cannot watch"))
    with pytest.raises(RuntimeError, match="cannot watch"):
        addresses(new_job())


def test_missing_and_doubled_ranks_are_named(new_job, server):
    server.script("LIST pods", page(pod(1)))
    with pytest.raises(RuntimeError, match=r"see timeout.*missing ranks \[0, 2\].*no pod"):
        addresses(new_job(3, timeout=0))
    twin = pod(0)
    twin["metadata"]["name"] = "twin"
    server.script("LIST pods", page(pod(0), twin))
    with pytest.raises(RuntimeError, match="p-0 and twin both have rank 0"):
        addresses(new_job())


@pytest.mark.parametrize("reason", ["InvalidImageName", "CrashLoopBackOff"])
def test_a_hopeless_pod_ends_a_wait_that_has_no_timeout(new_job, server, reason):
    container = {"name": "worker", "restartCount": 5, "state": {"waiting": {"reason": reason}}}
    container["lastState"] = {"terminated": {"exitCode": 1}}
    server.script("LIST pods", page(pod(0, ready=False, containerStatuses=[container])))
    with pytest.raises(RuntimeError, match=reason):
        new_job(timeout=None, image_spec=IMAGE).state()
    assert server.deleted() == ["statefulsets", "services", "secrets"]


def test_a_deleted_statefulset_ends_the_wait(new_job, server):
    server.script("GET statefulsets", (404, "not found"))
    with pytest.raises(RuntimeError, match="has been deleted"):
        addresses(new_job(timeout=None, image_spec=IMAGE))


@pytest.mark.parametrize("change", [{"uid": "second"}, {"restarts": 1}])
def test_a_lost_worker_is_not_its_own_replacement(new_job, server, change):
    server.script("LIST pods", page(pod(0)), page(pod(0)))
    server.script("WATCH pods", [], [{"type": "MODIFIED", "object": pod(0, **change)}])
    job = new_job(image_spec=IMAGE)
    assert addresses(job) == [job._replace("trainers", 0)]
    assert len(server.seen("WATCH pods")) == 2


@pytest.mark.parametrize("is_own", [True, False])
@pytest.mark.parametrize("fate", ["dead node", "never ends"])
def test_only_the_jobs_own_stuck_pod_is_removed(new_job, server, monkeypatch, is_own, fate):
    stuck = pod(0)
    if fate == "dead node":
        stuck["status"]["conditions"][0]["status"] = "False"
    else:
        stuck["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"
        monkeypatch.setattr(_search, "_OVERDUE_S", -1)
    server.script("LIST pods", page(pod(0)), page(stuck))
    server.script(
        "WATCH pods", [], [{"type": "ADDED", "object": pod(0, uid="new", ip="127.0.0.9")}]
    )
    job = new_job(image_spec=IMAGE if is_own else None)
    addresses(job)
    assert job._replace("trainers", 0) == "tcp://127.0.0.9:26600"
    forced = {"gracePeriodSeconds": 0, "preconditions": {"uid": "first"}}
    assert server.seen("DELETE pods") == [forced] * is_own


def test_a_saved_job_fits_only_the_same_request_and_keeps_its_context(new_job, server, config_file):
    job = new_job(image_spec=IMAGE)
    job.apply()
    saved = job_loads(job.dumps())
    assert TOKEN.encode() not in job.dumps()
    assert saved.can_run(new_job(timeout=5, image_spec=IMAGE))
    assert not saved.can_run(new_job(2, image_spec=IMAGE)) and not saved.can_run(new_job())
    server.script("GET statefulsets", (404, "not found"))
    assert not saved.can_run(job)
    text = config_file.read_text()
    config_file.write_text(text.replace('"current-context": "here"', '"current-context": "other"'))
    assert not saved.can_run(new_job(image_spec=IMAGE))
    saved.kill()
    assert len(server.deleted()) == 3


def test_a_cluster_that_is_away_is_not_taken_for_an_ended_job(new_job, server, monkeypatch):
    job = new_job(image_spec=IMAGE)
    job.apply()
    monkeypatch.setattr(_api, "_RETRY_S", 0)
    server.script("GET statefulsets", DROP, DROP, (404, "not found"))
    with pytest.raises(RuntimeError, match="no answer from Kubernetes"):
        job.can_run(job)
    assert not job._is_over() and job._is_over()


def test_a_configuration_is_saved_without_its_credentials(server, config_file, monkeypatch):
    given = kubernetes.client.Configuration()
    kubernetes.config.load_kube_config(str(config_file), client_configuration=given)
    job = KubernetesJob("ns", kubeconfig=KubeConfig.from_config(given))
    job.add_mesh("trainers", 1, image_spec=IMAGE)
    job.apply()
    assert TOKEN.encode() not in job.dumps() and TOKEN not in repr(vars(job))
    assert job_loads(job.dumps())._is_complete()
    monkeypatch.setattr(_config, "_given", {})  # as in another process
    with pytest.raises(RuntimeError, match="holds no credentials"):
        job_loads(job.dumps()).kill()
    monkeypatch.setenv("KUBECONFIG", str(config_file))
    job_loads(job.dumps()).kill()
    assert len(server.deleted()) == 3
