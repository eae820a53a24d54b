"""Trains a small GPT on one mesh of actors while an actor on another mesh evaluates it."""

import asyncio
import math
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import monarch.distributed  # noqa: F401 - adds the backend
from monarch.actor import Actor, HostMesh, current_rank, endpoint, this_host
from monarch.demo.display import Display
from monarch.demo.model import BATCH, CONTEXT, GPT, learning_rate
from monarch.demo.text import Corpus
from monarch.spmd import setup_torch_elastic_env_async

STEPS_PER_CALL = 5
EVALUATIONS = 10
PASSES_MAX = 20  # over the text; with more, the model only learns it by heart


class Trainer(Actor):
    def __init__(self, corpus: Corpus) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(current_rank().rank)  # each rank draws its own batches
        dist.init_process_group("monarch")
        self.windows = torch.tensor(corpus.encode(corpus.training)).unfold(0, CONTEXT + 1, 1)
        self.model = DistributedDataParallel(GPT(len(corpus.alphabet)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=0.1, fused=True)
        self.step = 0

    @endpoint
    def train(self, steps: int, rate: float) -> float:
        self.optimizer.param_groups[0]["lr"] = rate
        total = 0.0
        for _ in range(steps):
            loss = self.model(self.windows[torch.randint(len(self.windows), (BATCH,))])
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            total += loss.item()
        self.step += steps
        return total / steps

    @endpoint
    def weights(self) -> tuple[int, dict[str, torch.Tensor]]:
        return self.step, self.model.module.state_dict()

    def __cleanup__(self, error: Exception | None) -> None:
        dist.destroy_process_group()


class Evaluator(Actor):
    def __init__(self, corpus: Corpus, trainer: Trainer) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.corpus = corpus
        self.trainer = trainer
        self.windows = torch.tensor(corpus.encode(corpus.held_out)).unfold(0, CONTEXT + 1, CONTEXT)
        self.model = GPT(len(corpus.alphabet)).requires_grad_(False)

    @endpoint
    def evaluate(self) -> tuple[int, float]:
        # The weights go straight from actor to actor: the controller never sees them.
        step, weights = self.trainer.weights.call_one().get()
        self.model.load_state_dict(weights)
        return step, self.model(self.windows).item()

    @endpoint
    def write(self, length: int) -> str:
        prompt = self.corpus.encode(self.corpus.held_out[:CONTEXT])
        return self.corpus.decode(self.model.generate(prompt, length))


async def run(
    corpus: Corpus, hosts: HostMesh, trainers_per_host: int, steps: int | None, seconds: float
) -> None:
    """Trains until `steps` are done or `seconds` have passed, whichever comes first.

    `hosts` is this machine or a mesh of workers. The evaluator runs on this machine.
    """
    trainer_count = len(hosts) * trainers_per_host
    steps = steps or math.ceil(PASSES_MAX * len(corpus.training) / BATCH / CONTEXT / trainer_count)
    trainer_procs = hosts.spawn_procs({"trainers": trainers_per_host}, preload=["torch"])
    evaluator_procs = this_host().spawn_procs(preload=["torch"])
    await setup_torch_elastic_env_async(trainer_procs)
    trainers = trainer_procs.spawn("trainers", Trainer, corpus)
    first_trainer = trainers.flatten("rank").slice(rank=0)
    evaluator = evaluator_procs.spawn("evaluator", Evaluator, corpus, first_trainer)

    with Display(corpus, trainer_count) as display:

        async def evaluate(training_loss: float) -> None:
            step, held_out_loss = await evaluator.evaluate.call_one()
            display.evaluated(step, training_loss, held_out_loss)

        evaluations: list[asyncio.Task[None]] = []
        step, progress, start = 0, 0.0, 0.0
        while progress < 1:
            count = min(STEPS_PER_CALL, steps - step)
            losses = await trainers.train.call(count, learning_rate(progress))
            loss = sum(losses.values()) / trainer_count
            step += count
            start = start or time.monotonic()  # the trainers' start-up does not count
            progress = max(step / steps, (time.monotonic() - start) / seconds)
            display.trained(step, progress, loss)
            if progress * EVALUATIONS >= len(evaluations) + 1:
                evaluations.append(asyncio.create_task(evaluate(loss)))  # training goes on
        await asyncio.gather(*evaluations)

    display.finished(await evaluator.write.call_one(400))
    await evaluator_procs.stop()
    await trainer_procs.stop()
