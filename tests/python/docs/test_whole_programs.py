"""The examples of reinforcement learning, serving and fine-tuning work through failures."""

import json
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples"


def functions_of(name):
    return (EXAMPLES / name).read_text().partition('if __name__ == "__main__":')[0]


def learn(start_job, model, steps):
    job = start_job(
        functions_of("grpo.py")
        + f"""
curve, versions = asyncio.run(main({model!r}, {steps}, kills=True))
plot(curve, True, "curve.png")
import json
print(json.dumps([list(curve.values()), versions]))
"""
    )
    assert job.process.wait() == 0, job.stderr
    rewards, versions = json.loads(job.stdout.splitlines()[-1])
    assert re.findall(r"replica (\d) failed at step (\d+)", job.stderr) == [("0", str(steps // 2))]
    assert "A generator has died" in job.stdout
    assert [len(each) for each in versions] == [8] * steps
    assert all(step <= each <= step + 1 for step, used in enumerate(versions) for each in used)
    assert (job.folder / "curve.png").read_bytes().startswith(b"\x89PNG")
    return rewards


def test_grpo_learns_through_kills_from_each_sample_once_and_none_too_stale(start_job):
    rewards = learn(start_job, "tiny", 150)
    assert rewards[0] < 0.25 and rewards[-1] > 0.5


def test_serving_loses_no_request_to_kills_and_takes_new_weights(start_job):
    job = start_job(
        functions_of("serving.py")
        + """
from aiohttp.test_utils import TestClient, TestServer
from monarch import testing
from monarch._runtime import process
from monarch._inspection.client import snapshot
from monarch._inspection.client.job_client import JobClient as Job
import os

def alone(model, prompt, count):
    tokens = torch.tensor([server.tokenizer.encode(prompt, add_special_tokens=False)])
    return model.generate(tokens, max_new_tokens=count, do_sample=False)[0, -count:].tolist()

def kill_a_shard():
    procs = snapshot.take(Job.own(process.current().runtime)).procs
    os.kill(next(p.pid for p in procs if p.mesh.startswith("shards") and p.actors), 9)

async def check():
    async with TestClient(TestServer(server.application())) as client:
        async def ask(prompt, count, then=lambda: None):
            lines = []
            response = await client.post("/generate", json={"prompt": prompt, "tokens": count})
            async for line in response.content:
                lines.append(json.loads(line))
                if len(lines) == 1:
                    then()
            return [each["token"] for each in lines], {each["version"] for each in lines}

        prompts = [f"request {'x' * n}" for n in range(8)]
        expected = [(alone(old, prompt, 40), {1}) for prompt in prompts]
        first = server.replicas.slice(replicas=0)
        for kill in lambda: None, lambda: testing.kill(first), kill_a_shard:
            others = (ask(prompt, 40) for prompt in prompts[1:])
            assert await asyncio.gather(ask(prompts[0], 40, kill), *others) == expected

        assert await (await client.post("/weights", json={"model": "new"})).json() == {"version": 2}
        while (answer := await ask("Hello", 12))[1] != {2}:
            assert len(answer[0]) == 12
        assert answer[0] == alone(new, "Hello", 12) != alone(old, "Hello", 12)
        for path, body in ("/generate", {"prompt": ""}), ("/generate", []), ("/weights", {}):
            assert (await client.post(path, json=body)).status == 400

old, new = load("tiny"), load("tiny")
new.model.layers[0].mlp.up_proj.weight.data.neg_()
new.save_pretrained("new")
server = Server("tiny")
asyncio.run(check())
"""
    )
    assert job.wait() == 0, job.stderr


def test_clients_of_one_model_learn_their_own_things_and_do_not_disturb_each_other(run_script):
    # Torch's threads spin while they wait for each other, which is slow beside other tests.
    result = run_script((EXAMPLES / "fine_tuning_service.py").read_text(), OMP_NUM_THREADS=1)
    first, other, twin = re.findall(r"client\d: (.*)", result.stdout) or [result.stderr] * 3
    assert first == twin and first.endswith("says green tea") and other.endswith("says old maps")
