"""Trains through a kill beside loaders of which two are ill, and then runs a browser."""

import ctypes
import json
import os
import subprocess
import threading
import time
import urllib.request

import torch

from monarch import ft
from monarch.actor import Actor, current_rank, endpoint
from monarch.config import configure
from monarch.job import ProcessJob
from monarch.testing import kill


class Loader(Actor):
    @endpoint
    def load(self, shard):
        time.sleep(0.3 if current_rank().rank == 5 else 0.01)
        if current_rank().rank == shard % 16:
            print(f"loaded shard {shard}")

    @endpoint
    def decode(self):
        ctypes.PyDLL(None).sleep(1000)


def train(replica):
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in replica.steps(10**6, global_batch=64, model=model, optimizer=optimizer):
        for part in step.parts:
            x = torch.randn(len(part.samples), 8)
            loss = (model(x) - x.sin().sum(1, keepdim=True)).square().mean()
            (loss * part.weight).backward()
            step.record(loss=loss.item())
            time.sleep(0.02)
        if step.commit():
            optimizer.step()


def keep_loading(loaders):
    for shard in range(10**6):
        for each in [own.load.call(shard) for own in loaders]:
            each.get()


configure(stop_actor_timeout="1s", process_exit_timeout="1s")
job = ProcessJob({"hosts": 2}).enable_telemetry(include_dashboard=True)
state = job.state(None)
try:
    name = os.environ["LOADER_NAME"]
    loaders = state.hosts.spawn_procs({"cores": 8}, name=name).spawn(name, Loader)
    loaders.slice(hosts=1, cores=3).decode.broadcast()
    healthy = [
        loaders.slice(hosts=0),
        *(loaders.slice(hosts=1, cores=c) for c in (slice(3), slice(4, 8))),
    ]
    threading.Thread(target=keep_loading, args=[healthy], daemon=True).start()
    run = ft.start(train, 2)
    run.wait(120)
    kill(run.procs(1)[0])
    run.wait(300)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while len(json.load(opener.open(state.admin_url))["problems"]) != 2:
        time.sleep(0.2)
    browser = os.environ["BROWSER_COMMAND"].split("\n")
    with open("page.html", "w") as page:  # apart from the lines that the procs print
        subprocess.run([*browser, state.dashboard_url], stdout=page, check=True, timeout=60)
    run.abort()
finally:
    job.kill()
