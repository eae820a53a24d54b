"""Hugging Face's models, PEFT, the compilers and wrapped models all work under a plan."""

import peft
import pytest
import torch
import transformers
from functorch.compile import make_boxed_func
from models import (
    CASES,
    GPT,
    VOCABULARY,
    Case,
    adamw,
    assert_same_steps,
    assert_same_weights,
    even,
    llama,
    llama_batch,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

from monarch.parallel import Strategy, parallelize

pytestmark = pytest.mark.slow

PROMPTS = torch.tensor([[0, 0, 0, 5, 9], [7, 3, 8, 1, 4], [0, 0, 6, 6, 2], [0, 11, 12, 13, 14]])
GREEDY = {"attention_mask": (PROMPTS != 0).long(), "max_new_tokens": 12, "do_sample": False}


@pytest.mark.parametrize(
    "strategy",
    [Strategy(tensor=4), Strategy(pipeline=4), Strategy(2, 2), Strategy(tensor=2, pipeline=2)],
    ids=str,
)
def test_generation_with_a_cache_and_left_padding_is_that_of_one_process(four_procs, strategy):
    def build():
        model = llama(eos_token_id=[25, 9])
        lengths = []  # without a cache, a layer would see more than one new token
        hook = lambda module, args: lengths.append(args[0].shape[1])  # noqa: E731
        model.model.layers[-1].mlp.register_forward_pre_hook(hook)
        model.model.layers[-1].mlp.register_forward_hook(lambda m, a, out: out * (lengths[-1] <= 5))
        return model

    torch.manual_seed(0)
    unsplit = build().eval()
    with parallelize(
        build, four_procs, sample=PROMPTS, strategy=strategy, cluster=even(4)
    ) as model:
        expected = unsplit.generate(PROMPTS, **GREEDY)
        assert (expected[:, -1] == 0).any() and len(expected[:, 5:].unique()) > 8
        assert torch.equal(model.generate(PROMPTS, **GREEDY).get(), expected)
        beams = GREEDY | {"num_beams": 2, "max_new_tokens": 4, "return_dict_in_generate": True}
        found = model.generate(input_ids=PROMPTS, **beams).get().sequences
        assert torch.equal(found, unsplit.generate(PROMPTS, **beams).sequences)
        sampling = GREEDY | {"do_sample": True, "max_new_tokens": 3}
        one, again, other = (model.generate(PROMPTS, seed=s, **sampling).get() for s in (1, 1, 2))
        assert torch.equal(one, again) and not torch.equal(one, other)


def test_a_function_that_tells_the_prompts_apart_sees_all_of_them(four_procs):
    options = GREEDY | {"prefix_allowed_tokens_fn": lambda prompt, tokens: [20 + prompt]}
    with parallelize(
        llama, four_procs, sample=PROMPTS, strategy=Strategy(4), cluster=even(4)
    ) as model:
        assert model.generate(PROMPTS, **options).get()[:, -1].tolist() == [20, 21, 22, 23]


def test_distilgpt2_fine_tunes_generates_and_loads_with_from_pretrained(four_procs, tmp_path):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The monarch butterfly flies south", "Tensors move"]
    prompts = tokenizer(texts, padding=True, return_tensors="pt")
    x = dict(prompts, labels=prompts.input_ids.masked_fill(prompts.attention_mask == 0, -100))
    case = Case(
        lambda: transformers.AutoModelForCausalLM.from_pretrained(name),
        lambda *_: (x, None),
        {"optimizer": lambda params: torch.optim.SGD(params, lr=1e-3)},
    )
    alone, options = case.alone(), {"max_new_tokens": 4, "pad_token_id": tokenizer.eos_token_id}
    with case.start(four_procs, Strategy(tensor=2, pipeline=2)) as trainer:
        assert trainer.plan.splits["transformer.h.0.attn.c_attn.weight"].endswith("3 matrices")
        assert_same_steps(trainer, alone, case.batches(2))
        expected = alone.model.generate(**prompts, **options)
        assert torch.equal(trainer.generate(**prompts, **options).get(), expected)
        trainer.save_pretrained(tmp_path).get()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), alone.model.state_dict(), rtol=0, atol=1e-5)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert not [*tmp_path.glob(".*")]


def bert_config():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertConfig(
        vocab_size=VOCABULARY, num_attention_heads=2, **sizes, **no_dropout
    )


def test_bert_trains_on_masked_tokens_and_then_gets_a_new_head(four_procs, tmp_path):
    case = Case(
        lambda: transformers.BertForMaskedLM(bert_config()), llama_batch, {"optimizer": adamw}
    )
    alone = case.alone()
    with case.start(four_procs, Strategy(shard=2, tensor=2)) as trainer:
        assert_same_steps(trainer, alone, case.batches(2))
        trainer.save_pretrained(tmp_path).get()

    def batch(rows, length, generator):
        x, _ = llama_batch(rows, length, generator)
        return x | {"labels": x["input_ids"][:, 0] % 2}, None

    load = transformers.BertForSequenceClassification.from_pretrained
    case = Case(lambda: load(tmp_path), batch, {"optimizer": adamw})
    first, alone = alone.model.bert.embeddings.word_embeddings.weight, case.alone()
    torch.testing.assert_close(alone.model.bert.embeddings.word_embeddings.weight, first)
    with case.start(four_procs, Strategy(data=2, pipeline=2)) as trainer:
        assert_same_weights(trainer, alone, tolerance=0)
        assert_same_steps(trainer, alone, case.batches(2))


def test_lora_trains_only_its_adapters_and_saves_them(four_procs, tmp_path):
    llama().save_pretrained(base := tmp_path / "base")

    def build():
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], task_type="CAUSAL_LM")
        return peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained(base), config)

    case = Case(build, llama_batch, {"optimizer": adamw})
    alone, batches = case.alone(), case.batches(4)
    with case.start(four_procs, Strategy(shard=2, tensor=2)) as trainer:
        assert_same_steps(trainer, alone, batches[:2])
        trainer.switch(Strategy(pipeline=4))
        assert_same_steps(trainer, alone, batches[2:])
        expected = alone.model.generate(PROMPTS, **GREEDY)
        assert torch.equal(trainer.generate(PROMPTS, **GREEDY).get(), expected)
        trainer.save_pretrained(tmp_path / "adapter").get()
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(loaded.state_dict(), alone.model.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "strategy", [Strategy(shard=2, tensor=2), Strategy(2, pipeline=2)], ids=str
)
def test_a_model_may_recompute_by_itself(four_procs, strategy):
    def build():
        model = llama()
        model.gradient_checkpointing_enable()
        return model

    case = Case(build, llama_batch, {"optimizer": adamw})
    with case.start(four_procs, strategy) as trainer:
        assert_same_steps(trainer, CASES["llama"].alone(), case.batches(3))


def test_hidden_states_of_all_stages_reach_the_caller(four_procs):
    case = CASES["llama"]
    x = {"input_ids": PROMPTS, "output_hidden_states": True}
    with case.start(four_procs, Strategy(pipeline=4)) as trainer:
        found = trainer.forward(x).get().hidden_states
    torch.testing.assert_close(found, case.alone().infer(x).hidden_states)


@pytest.mark.parametrize("strategy", [Strategy(shard=2), Strategy(tensor=2)], ids=str)
def test_a_compiled_model_is_compiled_block_by_block(four_procs, tmp_path, strategy):
    def keep(graph, inputs):
        with (tmp_path / "graphs").open("a") as file:
            print(graph.code, file=file)
        return make_boxed_func(graph)

    def backend(graph, inputs):
        return aot_autograd(fw_compiler=keep)(graph, inputs)

    case = CASES["gpt"]
    compiled = Case(lambda: torch.compile(GPT(layers=2), backend=backend), case.batch, case.options)
    alone = Case(lambda: GPT(layers=2), case.batch, case.options).alone()
    with compiled.start(four_procs.slice(ranks=slice(2)), strategy) as trainer:
        assert_same_steps(trainer, alone, case.batches(2))
        assert_same_weights(trainer, alone)
    graphs = (tmp_path / "graphs").read_text().split("def forward")
    names = ["softmax", "gelu_backward"]
    if strategy.tensor > 1:
        names.append("all_reduce")
    assert any(all(name in graph for name in names) for graph in graphs)


def perceptron():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))


def vectors(rows, length, generator):
    return torch.randn(rows, 4, generator=generator), torch.randn(rows, 4, generator=generator)


PERCEPTRON = Case(perceptron, vectors, {"optimizer": adamw, "loss": F.mse_loss})


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.jit.script(perceptron()),
        lambda: torch.jit.trace(perceptron(), torch.ones(2, 4)),
    ],
    ids=["script", "trace"],
)
def test_torchscript_trains_under_data_parallelism_alone(four_procs, build):
    case, alone = Case(build, vectors, PERCEPTRON.options), PERCEPTRON.alone()
    with case.start(four_procs, "auto") as trainer:
        assert trainer.plan.strategy.data == 4
        assert_same_steps(trainer, alone, case.batches(3))
        with pytest.raises(ValueError, match=r"shard=4 cannot work: .*(TorchScript|meta device)"):
            trainer.switch(Strategy(shard=4)).get()
        assert_same_weights(trainer, alone)


def test_the_plan_takes_the_place_of_ddp_in_build_model_and_refuses_fsdp(four_procs):
    wrapped = Case(
        lambda: nn.parallel.DistributedDataParallel(perceptron()), vectors, PERCEPTRON.options
    )
    alone = PERCEPTRON.alone()
    with wrapped.start(four_procs, Strategy(shard=2, pipeline=2)) as trainer:
        assert_same_steps(trainer, alone, wrapped.batches(2))
        trainer.switch(Strategy(data=4))
        assert_same_steps(trainer, alone, wrapped.batches(2))
        assert_same_weights(trainer, alone)
    with pytest.raises(ValueError, match="wrapped the model in FSDPSequential"):
        Case(lambda: fully_shard(perceptron()), vectors, PERCEPTRON.options).start(
            four_procs, "auto"
        )
