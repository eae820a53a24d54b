"""The training jobs on `monarch.ft`, with its default settings."""

import functools

from monarch import ft

import training_kills
from training_job import JOBS, STEPS_MAX, Learner


def train(job: str, replica: ft.Replica) -> None:
    learner, batch = Learner(job, replica.index), JOBS[job].replicas * JOBS[job].share
    model, optimizer = learner.model, learner.optimizer
    for step in replica.steps(STEPS_MAX, batch, model=model, optimizer=optimizer):
        samples = 0
        for part in step.parts:
            (model(learner.windows(part.samples[0], len(part.samples))) * part.weight).backward()
            samples += len(part.samples)
        if step.commit():
            optimizer.step()
            learner.log(step.index, samples, batch)


def training(job: str, system: str) -> ft.Run:
    return ft.start(functools.partial(train, job), JOBS[job].replicas)


if __name__ == "__main__":
    training_kills.main(training)
