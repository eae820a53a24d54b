"""What models and optimizers keep in their own ways survives, as does a run's position."""

import copy
import json
import pickle
import threading
from pathlib import Path

import pytest
import torch
import transformers
from models import CASES, GPT, Alone, assert_same_steps, assert_same_weights, decay, even
from stateful import Averaging, Combined, Derived, Warming, case_of, spoilt
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from monarch.actor import ActorError, current_rank
from monarch.parallel import Strategy, parallelize
from monarch.parallel._analysis.results import Weight
from monarch.parallel._optimizers.traits import probe_optimizer

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def two_procs(four_procs):
    return four_procs.slice(ranks=slice(2))


@pytest.mark.slow
def test_attributes_and_optimizers_survive_switches_and_failed_steps(four_procs, two_procs):
    case = case_of(Warming)
    alone, batches = case.alone(), case.batches(5)
    moves = [
        (Strategy(pipeline=2, micro_batches=2), None),
        (Strategy(shard=2, pipeline=2), four_procs),
        (Strategy(data=2, tensor=2), None),
    ]
    with case.start(two_procs, Strategy(data=2)) as trainer:
        for batch, move in zip(batches, moves, strict=False):
            assert_same_steps(trainer, alone, [batch])
            with pytest.raises(ActorError, match="a bad target"):
                trainer.step(*spoilt(batch)).get()
            trainer.switch(*move).get()
        assert_same_steps(trainer, alone, batches[3:])
        assert_same_weights(trainer, alone)


@pytest.mark.slow
def test_combined_optimizers_follow_the_scheduler_through_switches(two_procs):
    def combined(parameters):
        parameters = [*parameters]
        return Combined(
            torch.optim.SGD([p for p in parameters if p.dim() < 2], lr=0.1, momentum=0.9),
            torch.optim.AdamW([p for p in parameters if p.dim() == 2], lr=1e-2, eps=1e-3),
        )

    options = {"optimizer": combined, "loss": CASES["gpt"].options["loss"], "scheduler": decay}
    batches, alone = CASES["gpt"].batches(2), Alone(GPT, **options)
    with parallelize(GPT, two_procs, sample=batches[0], cluster=even(2), **options) as trainer:
        for strategy in Strategy(shard=2), Strategy(pipeline=2), Strategy(tensor=2):
            trainer.switch(strategy).get()
            assert_same_steps(trainer, alone, batches)
        assert_same_weights(trainer, alone)


def test_an_attribute_that_cannot_move_is_refused_and_survives_that(two_procs):
    class Locking(nn.Linear):
        def forward(self, x):
            if self.training:
                self.locks = [*getattr(self, "locks", ()), threading.Lock()]
            return super().forward(x) + len(getattr(self, "locks", ()))

    case = case_of(lambda: Locking(4, 4), Averaging)
    alone, batches = case.alone(), case.batches(2)
    with case.start(two_procs, Strategy(data=2)) as trainer:
        assert_same_steps(trainer, alone, batches[:1])
        with pytest.raises(ValueError, match=r"0\.locks to something that cannot be pickled"):
            trainer.switch(Strategy(shard=2)).get()
        assert_same_steps(trainer, alone, batches[1:])


def test_saving_and_loading_call_what_the_model_and_the_optimizer_define(two_procs, tmp_path):
    case = case_of(Derived)
    alone, batches = case.alone(), case.batches(6)

    def reload():
        alone.model.load_state_dict(copy.deepcopy(alone.model.state_dict()))

    with case.start(two_procs, Strategy(shard=2)) as trainer:
        assert_same_steps(trainer, alone, batches[:1])
        (unfit := case.build().state_dict())["2.bias"] = torch.ones(1)
        with pytest.raises(ValueError, match="size mismatch"):
            trainer.load_state_dict(unfit).get()
        trainer.load_state_dict(trainer.state_dict().get()).get()
        reload()
        assert_same_steps(trainer, alone, batches[1:2])
        trainer.save(tmp_path / "saved").get()
    with case.start(two_procs, Strategy(pipeline=2)) as trainer:
        trainer.load(tmp_path / "saved").get()
        reload()
        assert_same_steps(trainer, alone, batches[2:4])
        trainer.switch(Strategy(tensor=2)).get()
        assert_same_steps(trainer, alone, batches[4:])
        assert_same_weights(trainer, alone)


def test_a_stored_checkpoint_of_format_2_opens(two_procs):
    case = case_of(lambda: nn.Linear(4, 4))
    alone, batches = case.alone(), case.batches(4)
    for batch in batches[:2]:
        alone.step(*batch)
    with case.start(two_procs, Strategy(pipeline=2)) as trainer:
        assert trainer.load(STORED / "trainer-format-2").get() == 2
        assert_same_steps(trainer, alone, batches[2:])


class Noting(nn.Linear):
    ranks = ()

    def forward(self, x):
        self.ranks += (current_rank().rank,) if self.training and x.max() > 50 else ()
        return super().forward(x)


class WithExtraState(Noting):
    def get_extra_state(self):
        return self.ranks

    def set_extra_state(self, state):
        self.ranks = state


class WithOwnKey(Noting):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "ranks"] = self.ranks

    def _load_from_state_dict(self, state, prefix, *arguments):
        self.ranks = state.pop(prefix + "ranks")
        super()._load_from_state_dict(state, prefix, *arguments)


@pytest.mark.parametrize("layer", [WithExtraState, WithOwnKey])
def test_a_modules_state_comes_back_to_its_own_data_rank(two_procs, tmp_path, layer):
    def noted(trainer):
        return trainer._apply(lambda e: e.partition.model[0].ranks).get()

    case = case_of(lambda: layer(4, 4), Averaging)
    with case.start(two_procs, Strategy(data=2)) as trainer:
        trainer.step(torch.full((4, 4), 60.0), torch.zeros(4, 4))
        trainer.save(tmp_path / "saved").get()
    with case.start(two_procs, Strategy(shard=2)) as trainer:
        trainer.load(tmp_path / "saved").get()
        trainer.switch(Strategy(data=2)).get()
        assert noted(trainer) == [(0,), (1,)]
    other = case.start(two_procs, Strategy(tensor=2))
    with other, pytest.raises(ValueError, match=r" 0(\.ranks)? differs between 2 data ranks"):
        other.load(tmp_path / "saved").get()


def test_save_pretrained_has_the_edited_config_and_what_hooks_give(two_procs, tmp_path):
    def doubled_norm(module, state, prefix, metadata):
        state[prefix + "weight"] = state[prefix + "weight"] * 2

    def build():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=2, **sizes)
        model = transformers.LlamaForCausalLM(config)
        model.model.norm.register_state_dict_post_hook(doubled_norm)
        return model

    def edit(engine):
        engine.partition.model.config.note = "edited"
        engine.partition.model.generation_config.max_length = 7

    sample = {"input_ids": torch.arange(8).view(4, 2)}
    options = {"sample": sample, "strategy": Strategy(shard=2), "cluster": even(2)}
    with parallelize(build, two_procs, **options) as trainer:
        trainer._apply(edit).get()
        trainer.switch(Strategy(pipeline=2)).get()
        trainer.save_pretrained(tmp_path).get()
    saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    assert (saved.config.note, saved.generation_config.max_length) == ("edited", 7)
    assert saved.model.norm.weight.tolist() == [2] * 8


@pytest.mark.parametrize(
    ("mixes", "is_found"),
    [
        (lambda weight, step: False, False),
        (lambda weight, step: min(weight.shape) >= 16, True),
        (lambda weight, step: weight.numel() > 1 << 24, True),
        (lambda weight, step: step % 7 == 0, True),
        (lambda weight, step: step % 1000 == 0, True),
        (lambda weight, step: step > 50_000, True),
    ],
)
def test_an_optimizer_that_mixes_elements_only_when_large_or_late_is_found(mixes, is_found):
    class Mixing(torch.optim.SGD):
        def step(self):
            for each in self.param_groups[0]["params"]:
                step = self.state[each]["step"] = self.state[each].get("step", 0) + 1
                each.grad /= each.grad.std() if mixes(each, step) else 1
            super().step()

    shapes = {"small": (16, 32), "huge": (16384, 53248), "bias": (32,)}
    weights = {name: Weight(shape, torch.float32, True) for name, shape in shapes.items()}
    traits = probe_optimizer(lambda given: Mixing(given, 0.1), weights, [], torch.device("cpu"))
    assert (bool(traits.coupled_within), traits.coupled_to_others) == (is_found, "")


def counting(procs, batch=4, size=16, shuffle=True, generator=None, **options):
    """Each sample lowers its own weight by one."""

    def build():
        model = nn.Linear(16, 1, bias=False)
        model.drawn = torch.rand(())
        nn.init.zeros_(model.weight)
        return model

    samples = TensorDataset(torch.eye(16)[:size], torch.zeros(size, 1))
    return parallelize(
        build, procs, data=DataLoader(samples, batch, shuffle, generator=generator),
        loss=lambda output, y: output.mean() * batch, optimizer=lambda p: torch.optim.SGD(p, 1),
        strategy=Strategy(data=2), cluster=even(2), **options,
    )  # fmt: skip


def test_a_run_goes_on_with_its_own_seed_and_order_or_is_refused(two_procs, tmp_path):
    def drawn(trainer):
        return trainer._apply(lambda engine: engine.partition.model.drawn).get()[0]

    with counting(two_procs, seed=7) as trainer:
        trainer.step(), trainer.step()
        trainer.save(tmp_path / "saved").get()
        first = drawn(trainer)
    with counting(two_procs, batch=8) as trainer:
        trainer.load(tmp_path / "saved").get()
        trainer.step().get()
        assert trainer.state_dict().get()["weight"].tolist() == [[-1] * 16]
        assert drawn(trainer) == first
    others = {
        "seed=7, not 0": {"seed": 0},
        "shuffle was True": {"shuffle": False},
        "length was 16": {"size": 12},
    }
    for message, changes in others.items():
        with counting(two_procs, **changes) as trainer:
            with pytest.raises(ValueError, match=message):
                trainer.load(tmp_path / "saved").get()
            assert not trainer.state_dict().get()["weight"].any()
            assert trainer.load(tmp_path / "saved", resume=False).get() == 2


def test_a_run_whose_generator_gave_the_order_is_refused_another(two_procs, tmp_path):
    with counting(two_procs, generator=torch.Generator().manual_seed(1)) as trainer:
        trainer.step()
        trainer.save(tmp_path / "saved").get()
    other = counting(two_procs, generator=torch.Generator().manual_seed(2))
    with other, pytest.raises(ValueError, match="generator's seed was 1"):
        other.load(tmp_path / "saved").get()


def test_a_checkpoint_of_format_1_keeps_its_order_whatever_the_generator(two_procs, tmp_path):
    with counting(two_procs) as trainer:
        trainer.step(), trainer.step()
        trainer.save(path := tmp_path / "saved").get()
    fields = pickle.loads((path / "objects.pickle").read_bytes())
    kept = "steps", "samples", "dataset_size", "tensors", "optimizers", "extra_states"
    fields = {key: fields[key] for key in kept} | {"values": {}}
    (path / "objects.pickle").write_bytes(pickle.dumps(fields))
    (path / "monarch.json").unlink()
    (path / "trainer.json").write_text(json.dumps({"format": 1, "steps": 2}))
    for _ in range(2):  # and so does a checkpoint of the run that went on from it
        with counting(two_procs, generator=torch.Generator().manual_seed(1)) as trainer:
            trainer.load(path).get()
            trainer.step()
            trainer.save(path).get()
            weights = trainer.state_dict().get()["weight"]
    assert weights.tolist() == [[-1] * 16]


def test_each_call_that_infers_draws_new_numbers_and_changes_no_step(two_procs):
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.randn(len(x), 4)

        def generate(self):
            return torch.randn(1)

    case = case_of(lambda: Noisy(4, 4), Averaging)
    case.build = lambda: Noisy(4, 4)
    x, y = case.batches(1)[0]
    with case.start(two_procs, Strategy(data=2)) as trainer:
        undisturbed = [trainer.step(x, y).get() for _ in range(2)]
    with case.start(two_procs, Strategy(data=2)) as trainer:
        losses, draws = [trainer.step(x, y).get()], []
        for handle in trainer, pickle.loads(pickle.dumps(trainer)):
            draws += handle.forward(x).get().sum().item(), handle.evaluate(x, y).get()
            draws.append(handle.generate().get().item())
            trainer.switch(Strategy(data=2)).get()
        assert len(set(draws)) == 6
        assert [*losses, trainer.step(x, y).get()] == undisturbed


def test_auto_keeps_the_batch_whole_for_a_loss_that_needs_it(two_procs):
    case = case_of(lambda: nn.Linear(4, 4), Averaging)
    case.options["loss"] = lambda output, y: (output @ y.T).logsumexp(1).mean()
    with case.start(two_procs, Strategy.auto(), rows=4096) as trainer:
        assert_same_steps(trainer, case.alone(), case.batches(2))


def test_a_url_is_no_path_and_a_save_that_was_cut_short_loads(two_procs, tmp_path):
    case, path = case_of(lambda: nn.Linear(4, 4)), tmp_path / "saved"
    with case.start(two_procs, Strategy(shard=2)) as trainer:
        for method in trainer.save, trainer.load, trainer.save_pretrained:
            with pytest.raises(ValueError, match="is a URL"):
                method(Path("s3://bucket/saved"))
        trainer.save(path).get()
        trainer.step(*case.batches(1)[0])
        trainer.save(newer := tmp_path / "newer").get()
        manifest = json.loads((newer / "monarch.json").read_text())
        newer.rename(waiting := path / f".partial-{'0' * 32}")
        (waiting / "__0_0.distcp").replace(path / "__0_0.distcp")
        (path / "monarch.json").write_text(json.dumps(manifest | {"staged_in": waiting.name}))
        assert trainer.load(path).get() == 1
        trainer.save(path).get()
    assert not [*path.glob(".partial-*")]
