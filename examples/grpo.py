"""Reinforcement learning with GRPO, in which every part has its own mesh, and any may be killed.

    generators -> reward -> replay buffer -> learner replicas -> weight store -> generators
                                                                             -> evaluator

The model is shown three things, and is rewarded for naming the last. Run `python grpo.py --kill`,
or with `--model tiny` for a quick look. It needs transformers and matplotlib.
"""

import argparse
import asyncio
import itertools
import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from monarch import testing
from monarch.actor import Actor, Restart, SupervisionError, concurrent_endpoint, endpoint, this_host
from monarch.parallel import Trainer, parallelize
from monarch.rdma import WeightStore

WORDS = [
    "cat",
    "dog",
    "sun",
    "moon",
    "tree",
    "fish",
    "book",
    "door",
    "rain",
    "fire",
    "milk",
    "road",
]
PROMPTS, GROUP, NEW_TOKENS = 8, 8, 2  # for each step; completions of each prompt; their length
STALENESS = 1  # a step learns from weights that are at most so many steps old
CLIP = 0.2
PRELOAD = ["torch", "transformers.models.gpt2.modeling_gpt2"]

PUZZLES = list(itertools.permutations(WORDS, 3))
random.Random(0).shuffle(PUZZLES)
HELD_OUT, TRAINING = PUZZLES[:64], PUZZLES[64:]


def prompt_for(puzzle: tuple[str, ...]) -> str:
    return "I saw a {} , a {} and a {} . The last one was the".format(*puzzle)


def version_for(step: int) -> int:
    """Of the weights with which that step begins."""
    return step + 1


def load(name: str) -> tuple[Any, Any]:
    logging.getLogger().setLevel(logging.WARNING)  # a proc starts at INFO
    transformers.logging.disable_progress_bar()
    if name != "tiny":
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        return model.eval(), transformers.AutoTokenizer.from_pretrained(name)
    import tokenizers

    words = dict.fromkeys([*WORDS, *prompt_for(PUZZLES[0]).split(), "?"])
    split = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "?")
    )
    split.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    sizes = {"vocab_size": len(words), "n_positions": 32, "n_embd": 128, "n_layer": 1, "n_head": 4}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False)
    )
    return model.eval(), transformers.PreTrainedTokenizerFast(tokenizer_object=split)


@dataclass
class Rollout:
    """A group of completions of one prompt."""

    version: int
    tokens: torch.Tensor  # the prompt's, and then the completion's
    log_probs: torch.Tensor
    rewards: torch.Tensor


class Reward(Actor):
    @endpoint
    def score(self, puzzles: list[tuple[str, ...]], completions: list[str]) -> torch.Tensor:
        pairs = zip(puzzles, completions, strict=True)
        return torch.tensor([float(text.split()[:1] == [puzzle[-1]]) for puzzle, text in pairs])


class ReplayBuffer(Actor):
    """Keeps each rollout, by its sample number, until its step has been made."""

    def __init__(self) -> None:
        self.rollouts: dict[int, asyncio.Future[Rollout]] = {}
        self.first = 0  # those before it have been learned from

    @concurrent_endpoint
    async def put(self, sample: int, rollout: Rollout) -> None:
        if rollout.version < version_for(sample // PROMPTS) - STALENESS:
            raise ValueError(f"version {rollout.version} is too stale for sample {sample}")
        if (
            sample >= self.first and not self._slot(sample).done()
        ):  # or a retry has brought it twice
            self._slot(sample).set_result(rollout)

    @concurrent_endpoint
    async def get(self, samples: range) -> list[Rollout]:
        return [await asyncio.shield(self._slot(sample)) for sample in samples]

    @concurrent_endpoint
    async def forget_before(self, step: int) -> None:
        self.first = max(self.first, step * PROMPTS)
        self.rollouts = {n: each for n, each in self.rollouts.items() if n >= self.first}

    def _slot(self, sample: int) -> asyncio.Future[Rollout]:
        return self.rollouts.setdefault(sample, asyncio.Future())


class Sampler(Actor):
    """A generator, or the evaluator."""

    def __init__(self, name: str, store: WeightStore, reward: Reward, buffer: ReplayBuffer) -> None:
        torch.set_num_threads(1)
        self.model, self.tokenizer = load(name)
        self.store, self.reward, self.buffer = store, reward, buffer

    @endpoint
    def generate(self, samples: range) -> None:
        wanted = version_for(samples[0] // PROMPTS) - STALENESS
        version = self.store.pull(self.model, min_version=wanted).get()
        torch.manual_seed(samples[0])
        puzzles = [TRAINING[sample % len(TRAINING)] for sample in samples for _ in range(GROUP)]
        groups = zip(*(each.split(GROUP) for each in self._complete(puzzles)), strict=True)
        for sample, group in zip(samples, groups, strict=True):
            self.buffer.put.call_one(
                sample, Rollout(version, *(each.clone() for each in group))
            ).get()

    @endpoint
    def evaluate(self, min_version: int) -> tuple[int, float]:
        version = self.store.pull(self.model, min_version).get()
        return version, self._complete(HELD_OUT)[2].mean().item()

    @torch.no_grad()
    def _complete(self, puzzles: list[tuple[str, ...]]) -> tuple[torch.Tensor, ...]:
        tokens = self.tokenizer([*map(prompt_for, puzzles)], return_tensors="pt").input_ids
        log_probs = []
        for _ in range(NEW_TOKENS):
            output = self.model(tokens, logits_to_keep=1, use_cache=False)
            choices = torch.distributions.Categorical(logits=output.logits)
            tokens = torch.cat([tokens, new := choices.sample()], 1)
            log_probs.append(choices.log_prob(new))
        texts = self.tokenizer.batch_decode(tokens[:, -NEW_TOKENS:])
        return tokens, torch.cat(log_probs, 1), self.reward.score.call_one(puzzles, texts).get()


def batch_of(rollouts: list[Rollout]) -> tuple[dict[str, Any], tuple[torch.Tensor, ...]]:
    rewards = torch.stack([each.rewards for each in rollouts])
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    tokens = torch.cat([each.tokens for each in rollouts])
    log_probs = torch.cat([each.log_probs for each in rollouts])
    inputs = {"input_ids": tokens[:, :-1], "logits_to_keep": NEW_TOKENS, "use_cache": False}
    return inputs, (tokens[:, -NEW_TOKENS:], log_probs, advantages.view(-1, 1))


def grpo_loss(output: Any, targets: tuple[torch.Tensor, ...]) -> torch.Tensor:
    completions, old_log_probs, advantages = targets
    log_probs = output.logits.log_softmax(-1).gather(-1, completions[..., None])[..., 0]
    ratios = (log_probs - old_log_probs).exp()
    gains = [each * advantages for each in (ratios, ratios.clamp(1 - CLIP, 1 + CLIP))]
    return -torch.minimum(*gains).mean()


def start_learner(name: str) -> Trainer:
    length = len(load(name)[1](prompt_for(PUZZLES[0])).input_ids) + NEW_TOKENS
    tokens = torch.zeros(GROUP, length, dtype=torch.int64)
    blank = Rollout(0, tokens, torch.zeros(GROUP, NEW_TOKENS), torch.rand(GROUP))
    lr = 3e-4 if name == "tiny" else 2e-5
    return parallelize(
        lambda: load(name)[0], this_host(), replicas=2, device="cpu", preload=PRELOAD,
        sample=batch_of([blank] * PROMPTS), loss=grpo_loss, clip=1.0,
        optimizer=lambda params: torch.optim.Adam(params, lr=lr, fused=True),
    )  # fmt: skip


async def keep_learning(
    learner: Trainer, store: WeightStore, buffer: ReplayBuffer, steps: int, kills: dict[int, Any]
) -> list[list[int]]:
    """Returns for each step the versions that its samples came from."""
    versions = []
    for step in range(steps):
        if step in kills:
            testing.kill(kills[step])
        await learner.publish(store, version=version_for(step))
        rollouts = await buffer.get.call_one(range(step * PROMPTS, (step + 1) * PROMPTS))
        await learner.step(*batch_of(rollouts))
        buffer.forget_before.broadcast(step + 1)
        versions.append([each.version for each in rollouts])
    await learner.publish(store, version=version_for(steps))
    return versions


async def keep_generating(generator: Sampler, batches: Iterator[range]) -> None:
    for samples in batches:
        while True:
            try:
                await generator.generate.call_one(samples)
                break
            except SupervisionError:
                print("A generator has died. Its replacement takes its samples.")


async def keep_evaluating(evaluator: Sampler, steps: int) -> dict[int, float]:
    curve: dict[int, float] = {}
    while steps not in curve:
        wanted = min(max(curve) + max(steps // 10, 1), steps) if curve else 0
        version, reward = await evaluator.evaluate.call_one(version_for(wanted))
        curve[version - 1] = reward
        print(f"step {version - 1:3}: held-out reward {reward:.2f}", flush=True)
    return curve


async def main(name: str, steps: int, kills: bool) -> tuple[dict[int, float], list[list[int]]]:
    host, store = this_host(), WeightStore()
    reward = host.spawn_procs(name="reward", preload=PRELOAD).spawn("reward", Reward)
    buffer = host.spawn_procs(name="buffer", preload=PRELOAD).spawn("buffer", ReplayBuffer)

    def samplers(role: str, count: int) -> Sampler:
        procs = host.spawn_procs({role: count}, name=role, preload=PRELOAD, restart=Restart())
        return procs.spawn(role, Sampler, name, store, reward, buffer)

    generators, evaluator = samplers("generators", 2), samplers("evaluator", 1)
    batches = (range(n, n + PROMPTS // 2) for n in range(0, steps * PROMPTS, PROMPTS // 2))
    with await asyncio.to_thread(start_learner, name) as learner:
        [replica] = await asyncio.to_thread(learner.procs, 0)
        victims = {steps // 4: generators.slice(generators=0), steps // 2: replica}
        curve, versions, *_ = await asyncio.gather(
            keep_evaluating(evaluator, steps),
            keep_learning(learner, store, buffer, steps, victims if kills else {}),
            *(keep_generating(generators.slice(generators=n), batches) for n in range(2)),
        )
    return curve, versions


def plot(curve: dict[int, float], kills: bool, path: str) -> None:
    from matplotlib.figure import Figure

    axes = Figure((6, 3.2), layout="constrained").subplots()
    axes.plot(list(curve), list(curve.values()), marker="o")
    if kills:
        axes.axvline(
            max(curve) // 2, color="tab:red", linestyle=":", label="a learner replica died"
        )
        axes.legend(loc="lower right")
    axes.set(xlabel="step", ylabel="held-out reward", ylim=(-0.03, 1.03))
    axes.figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a language model with GRPO.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help='or "tiny"')
    parser.add_argument("--steps", type=int, help="30, or 150 for the tiny model")
    parser.add_argument("--kill", action="store_true", help="a generator and a learner replica")
    parser.add_argument("--plot", default="grpo.png", metavar="FILE")
    options = parser.parse_args()
    steps = options.steps or (150 if options.model == "tiny" else 30)
    curve, _ = asyncio.run(main(options.model, steps, options.kill))
    plot(curve, options.kill, options.plot)
