"""Hugging Face's `Trainer` on a mesh against the stock one, argument by argument.

Every field of `TrainingArguments` and every argument of the stock `Trainer` is compared, refused,
or listed with the reason why no result depends on it.
"""

import copy
import dataclasses
import inspect
import json
import sys
from pathlib import Path

import cloudpickle
import frameworks
import models
import pytest
import tokenizers
import torch
import transformers
from frameworks import At, Scaled, arguments, history, pad, pretrained, texts
from hosts import PATIENCE_S
from safetensors.torch import load_file

from monarch.actor import ActorError, this_host
from monarch.parallel import Strategy
from monarch.parallel.transformers import Trainer

cloudpickle.register_pickle_by_value(sys.modules[__name__])

EVALUATING = {"eval_strategy": "steps", "eval_steps": 1}
SAVING = {"save_strategy": "steps", "save_steps": 1}
BEST = EVALUATING | SAVING | {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
WORKERS = {"dataloader_num_workers": 1}

#: Each case sets its fields to something other than their defaults.
COMPARED = [
    {"per_device_train_batch_size": 7, "per_device_eval_batch_size": 3, "output_dir": "other"},
    {"max_steps": -1, "num_train_epochs": 1.5, "logging_strategy": "epoch"},
    {"max_steps": 6, "dataloader_drop_last": True, "logging_steps": 4, "logging_first_step": True},
    {"learning_rate": 3e-2, "weight_decay": 0.5, "warmup_steps": 2},
    {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 4e-3}},
    {"adam_beta1": 0.5, "adam_beta2": 0.6, "adam_epsilon": 1e-2},
    {"optim": "adamw_torch", "optim_target_modules": ["c_fc"]},
    {"optim": "sgd", "optim_args": "momentum=0.9,nesterov=True"},
    {"optim": "adagrad", "optim_args": "eps=0.01,lr_decay=0.5"},
    {"optim": "rmsprop", "optim_args": "eps=0.01,alpha=0.5"},
    {"gradient_accumulation_steps": 3, "average_tokens_across_devices": False},
    {"accelerator_config": {"gradient_accumulation_kwargs": {"num_steps": 2}}},
    {"max_grad_norm": 0.1},
    {"max_grad_norm": 0},
    {"label_smoothing_factor": 0.1},
    {"bf16": True},
    {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": False}},
    {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    {"use_cache": True, "include_num_input_tokens_seen": "non_padding"},
    {"logging_nan_inf_filter": False, "torch_empty_cache_steps": 1},
    EVALUATING | {"eval_delay": 2, "eval_on_start": True, "prediction_loss_only": True},
    {"eval_accumulation_steps": 1, "include_for_metrics": ["loss", "inputs"]},
    {"eval_do_concat_batches": False},
    {"eval_use_gather_object": True},
    {"batch_eval_metrics": True},
    SAVING | {"save_total_limit": 2, "save_only_model": True, "enable_jit_checkpoint": True},
    BEST | {"greater_is_better": True},
    {"seed": 7},
    {"data_seed": 7},
    WORKERS | {"dataloader_persistent_workers": True, "dataloader_prefetch_factor": 1},
    WORKERS | {"dataloader_multiprocessing_context": "fork", "dataloader_in_order": False},
    {"remove_unused_columns": False, "label_names": ["labels"], "dataloader_pin_memory": False},
    {"train_sampling_strategy": "sequential"},
    {"train_sampling_strategy": "group_by_length", "length_column_name": "size"},
    {"train_sampling_strategy": "batch_rebalance", "gradient_accumulation_steps": 2},
]
COMPILED = {"torch_compile": True, "torch_compile_backend": "inductor"}
RESUMED = [{}, {"ignore_data_skip": True}, {"restore_callback_states_from_checkpoint": True}]
REFUSED = {
    **dict.fromkeys(["fp16", "fp16_full_eval", "bf16_full_eval", "tf32", "fsdp"], True),
    **dict.fromkeys(["use_liger_kernel", "auto_find_batch_size", "full_determinism"], True),
    "neftune_noise_alpha": 5,
    "torch_compile_mode": "max-autotune",
    "deepspeed": "config.json",
    "parallelism_config": "any",
    "debug": ["underflow_overflow"],
}
IRRELEVANT = {
    "only for an argument that is refused": "liger_kernel_config fsdp_config",
    "only under torchrun, which is refused": """ddp_find_unused_parameters ddp_bucket_cap_mb
        ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout local_rank log_on_each_node
        log_level_replica save_on_each_node""",
    "for what is printed or reported": """log_level disable_tqdm report_to run_name project
        trackio_space_id trackio_bucket_id trackio_static_space_id skip_memory_metrics""",
    "for uploading what has been saved": """push_to_hub hub_token hub_private_repo hub_model_id
        hub_strategy hub_always_push hub_revision""",
    "for scripts, not for the Trainer": "do_train do_eval do_predict resume_from_checkpoint",
    "where it runs": "use_cpu",
}


def tokenizer():
    words = tokenizers.models.WordLevel({"pad": 0, "other": 1, "end": 2}, "other")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="pad", eos_token="end"
    )


class Stream(torch.utils.data.IterableDataset):
    """It gives each sample once."""

    def __init__(self, items):
        self.items = iter(items)

    def __iter__(self):
        return self.items


def without_labels(items):
    """Those of some batches are all ignored."""
    batch = pad(items)
    return batch | {"labels": batch["labels"].fill_(-100)} if len(items) == 3 else batch


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits.flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")
    return loss / num_items_in_batch


#: Functions that give each trainer objects of its own.
GIVEN = {
    "model_init": lambda: {"model_init": lambda trial: models.llama()},
    "data_collator": lambda: {"data_collator": without_labels, "train_dataset": texts(8, 0)},
    "train_dataset": lambda: {"train_dataset": Stream(texts(23, 0))},
    "eval_dataset": lambda: {"eval_dataset": {"one": texts(3, 3), "two": texts(5, 4)}},
    "processing_class": lambda: {"processing_class": tokenizer()},
    "compute_loss_func": lambda: {"compute_loss_func": summed_loss},
    "compute_metrics": lambda: {"compute_metrics": None},
    "callbacks": lambda: {"callbacks": [At("on_step_end", lambda _, model, __: model.eval())]},
    "optimizer_cls_and_kwargs": lambda: {
        "optimizer_cls_and_kwargs": (Scaled, {"lr": 0.1, "scale": 3})
    },
    "preprocess_logits_for_metrics": lambda: {
        "preprocess_logits_for_metrics": lambda logits, labels: logits.tanh()
    },
}
NOT_GIVEN = {
    "model": frameworks.llama,
    "optimizers": lambda: (1, 1),
}


def gpt2():
    """The stock Trainer counts its labels unshifted, and so its loss is no mean."""
    sizes = {"vocab_size": 40, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 16}
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "initializer_range": 0.2}
    tokens = {"bos_token_id": 1, "eos_token_id": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes | dropouts | tokens))


@pytest.fixture(scope="module")
def procs():
    mesh = this_host().spawn_procs({"procs": 2}, preload=[*models.PRELOAD, "peft"])
    yield mesh
    mesh.stop().get(timeout=PATIENCE_S)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    torch.manual_seed(0)
    return pretrained(gpt2(), tmp_path_factory.mktemp("start"))


def sums(prediction, compute_result=True):
    """Of all that a metric is given."""
    arrays = torch.utils._pytree.tree_leaves([*prediction])
    return {f"sum_{n}": float(abs(each).sum()) for n, each in enumerate(arrays) if each is not None}


def saved_files(folder):
    """The weights and the configurations, also of checkpoints."""
    weights = {str(f.relative_to(folder)): load_file(f) for f in folder.rglob("*.safetensors")}
    configs = {
        str(file.relative_to(folder)): json.loads(file.read_text())
        for file in folder.rglob("*config.json")
    }
    for config in configs.values():
        config.get("target_modules", []).sort()  # a set
    return weights, configs


def train_once(trainer):
    trainer.train()


@pytest.fixture
def compare(procs, start, tmp_path):
    """Uses both trainers alike, and compares their logs, metrics, predictions and files."""

    def outcome(name, kind, settings, given, use):
        folder = tmp_path / name / settings.get("output_dir", "")
        args = arguments(folder, **{k: v for k, v in settings.items() if k != "output_dir"})
        given = {"model_init": start, "compute_metrics": sums} | given
        trainer = frameworks.stock_trainer(args, kind, **given)
        try:
            use(trainer)
            trainer.evaluate()
            data = trainer.eval_dataset
            predictions, labels, metrics = trainer.predict(texts(6, 2) if "one" in data else data)
            trainer.save_model()
        finally:
            getattr(trainer, "close", lambda: None)()
        weights, configs = saved_files(Path(args.output_dir))
        results = {"history": history(trainer), "predictions": predictions, "labels": labels}
        return results | {"loss": metrics["test_loss"], "weights": weights}, configs

    def run(settings, given=dict, strategy=None, use=train_once):
        own = {"procs": procs, "strategy": strategy or Strategy(shard=2)}
        own["options"] = {"cluster": models.even(2)}
        stock, stock_configs = outcome(
            "stock", transformers.Trainer, copy.deepcopy(settings), given(), use
        )
        ours, configs = outcome("ours", Trainer, copy.deepcopy(settings), given() | own, use)
        rtol, atol = (5e-2, 0.1) if settings.get("bf16") else (2e-4, 5e-5)
        torch.testing.assert_close(ours, stock, rtol=rtol, atol=atol, equal_nan=True)
        assert configs == stock_configs

    return run


def test_no_argument_is_left_out():
    fields = {each.name for each in dataclasses.fields(transformers.TrainingArguments)}
    irrelevant = " ".join(IRRELEVANT.values()).split()
    assert fields - {*irrelevant, *REFUSED}.union(*COMPARED, COMPILED, *RESUMED) == set()
    names = inspect.signature(transformers.Trainer.__init__).parameters.keys()
    assert names == {"self", "args", *GIVEN, *NOT_GIVEN}


@pytest.mark.parametrize("settings", COMPARED, ids="-".join)
def test_a_field_has_its_stock_effect(compare, settings):
    compare(settings)


@pytest.mark.parametrize("name", GIVEN)
def test_an_argument_has_its_stock_effect(compare, name):
    compare({}, GIVEN[name])


@pytest.mark.timeout(900)
def test_compiling_has_its_stock_effect(compare):
    def use(trainer):
        trainer.train()
        assert not isinstance(trainer, Trainer) or trainer.parallel.plan.strategy.compile

    data = [{"input_ids": torch.arange(1, 9).roll(number)} for number in range(6)]  # of one shape
    settings = COMPILED | {"per_device_train_batch_size": 6, "per_device_eval_batch_size": 6}
    compare(settings, lambda: {"train_dataset": data, "eval_dataset": data}, use=use)


def test_adafactor_has_its_stock_effect(compare):
    compare({"optim": "adafactor"}, lambda: {"model_init": frameworks.llama}, Strategy(data=2))


@pytest.mark.parametrize("name", REFUSED)
def test_a_field_is_refused_also_when_it_is_set_later(procs, start, tmp_path, name):
    trainer = frameworks.stock_trainer(arguments(tmp_path), Trainer, model_init=start, procs=procs)
    setattr(trainer.args, name, REFUSED[name])
    with pytest.raises(ValueError, match=name):
        Trainer(model_init=start, procs=procs, args=trainer.args)
    with pytest.raises(ValueError, match=name):
        trainer.train()


@pytest.mark.parametrize("name", NOT_GIVEN)
def test_an_argument_is_refused(procs, start, tmp_path, name):
    with pytest.raises((ValueError, RuntimeError), match=name):
        Trainer(
            model_init=start, procs=procs, args=arguments(tmp_path), **{name: NOT_GIVEN[name]()}
        )


@pytest.mark.parametrize("settings", RESUMED, ids=lambda each: "-".join(each) or "plain")
def test_resuming_has_its_stock_effect(compare, settings):
    def decay(step, model, optimizer):
        if step == 0:
            optimizer.param_groups[0]["weight_decay"] = 2

    def use(trainer):
        trainer.train()
        trainer.args.max_steps = 5
        trainer.train(resume_from_checkpoint=True)

    saving = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
    compare(saving | settings, lambda: {"callbacks": [At("on_step_begin", decay)]}, use=use)


def test_each_train_starts_anew_as_in_the_stock_one(compare):
    def use(trainer):
        trainer.evaluate()
        trainer.train()
        trainer.args.learning_rate *= 2
        trainer.train()

    compare({}, use=use)


def test_an_untrained_model_is_edited_as_in_the_stock_one(compare):
    def use(trainer):
        trainer.model.transformer.h[0].attn.scaling = 3.0
        trainer.model.config.note = "edited"
        trainer.model.transformer.ln_f.weight.data *= 2

    compare({}, use=use)


class Counting(transformers.LlamaForCausalLM):
    """Its `forward` changes an attribute, and its `train` keeps a layer in evaluation mode."""

    def __init__(self, config):
        super().__init__(config)
        self.calls, self.table = 0, torch.linspace(1, 2, 8)

    def forward(self, input_ids, attention_mask, labels):
        self.calls += self.training
        output = super().forward(input_ids, attention_mask, labels=labels, use_cache=False)
        output.loss = output.loss * self.table[self.calls]
        return output

    def train(self, mode=True):
        super().train(mode).model.layers.eval()
        return self


@pytest.mark.parametrize("strategy", ["data", "pipeline"])
def test_attributes_go_both_ways(compare, strategy):
    def edit(step, model, optimizer):
        assert model.calls == [0, 1, 1][step]
        model.calls *= step != 1
        model.table[1] += 1

    def given():
        config = models.llama(num_hidden_layers=2, attention_dropout=0.5).config
        callbacks = [At("on_step_begin", edit)]
        return {"model_init": lambda: Counting(config), "callbacks": callbacks}

    compare({}, given, Strategy(**{strategy: 2}))


def test_a_change_to_a_class_is_refused(procs, tmp_path):
    kind = type("Own", (transformers.LlamaForCausalLM,), {"temperature": 1.0})
    config = models.llama().config
    callback = At("on_train_begin", lambda *_: setattr(kind, "temperature", 2.0))
    given = {"model_init": lambda: kind(config), "callbacks": [callback], "procs": procs}
    with pytest.raises(ValueError, match=r"Own\.temperature has changed"):
        frameworks.stock_trainer(arguments(tmp_path), Trainer, **given).train()


def test_a_change_to_a_variable_that_forward_reads_is_refused(procs, tmp_path):
    settings, config = {"gain": 1.0}, models.llama().config

    class Own(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, attention_mask=None):
            output = super().forward(input_ids, attention_mask, labels=labels)
            return {"loss": output.loss * settings["gain"]}

    callback = At("on_train_begin", lambda *_: settings.update(gain=2.0))
    given = {"model_init": lambda: Own(config), "callbacks": [callback], "procs": procs}
    with pytest.raises(ValueError, match="the variable settings has changed"):
        frameworks.stock_trainer(arguments(tmp_path), Trainer, **given).train()


def test_edits_survive_a_switch_and_a_failed_call(compare):
    def use(trainer):
        def edit(step, model, optimizer):
            if step == 0:
                model.transformer.h[0].attn.scaling = 3.0
                model.transformer.h[1].requires_grad_(False)
                model.generation_config.eos_token_id = [2, 9]
                optimizer.param_groups[0]["weight_decay"] = 2
            elif isinstance(trainer, Trainer) and step == 1:
                trainer.parallel.switch(Strategy(pipeline=2)).get()
            elif isinstance(trainer, Trainer):
                with pytest.raises(ActorError):
                    trainer.parallel.forward({"input_ids": torch.full((2, 3), 99)}).get()

        trainer.add_callback(At("on_step_begin", edit))
        trainer.train()

    compare({}, use=use)


def test_views_and_copies_of_weights_behave_as_in_the_stock_one(compare):
    def use(trainer):
        kept = {}

        def average(step, model, optimizer):
            if not kept:
                kept.update(views=model.state_dict(), copy=copy.deepcopy(model))
            for name, each in kept["copy"].named_parameters():
                each.data.lerp_(kept["views"][name], 0.5)
            kept["views"]["transformer.ln_f.bias"].add_(0.1)

        trainer.add_callback(At("on_step_end", average))
        trainer.train()
        kept["copy"].save_pretrained(Path(trainer.args.output_dir, "average"))

    compare({}, strategy=Strategy(tensor=2), use=use)


def test_an_adapter_is_turned_off_and_merged_as_in_the_stock_one(compare):
    def use(trainer):
        trainer.train()
        with trainer.model.disable_adapter():
            trainer.evaluate()
        merged = copy.deepcopy(trainer.model).merge_and_unload()
        merged.save_pretrained(Path(trainer.args.output_dir, "merged"))

    compare({}, lambda: {"model_init": frameworks.lora}, use=use)


def unfreeze(model, optimizer):
    model.requires_grad_(True)


MISTAKES = {
    "the gradient of": lambda model, _: model.lm_head.weight.grad,
    "the optimizer's state": lambda _, optimizer: optimizer.state_dict(),
    "other parameters": lambda _, optimizer: optimizer.param_groups[0]["params"].pop(),
    "the optimizer's scale": lambda _, optimizer: setattr(optimizer.optimizer, "scale", 2),
    "middle of an update": lambda model, _: model.lm_head.weight.data.zero_(),
    "another shape": lambda model, _: model.resize_token_embeddings(48, mean_resizing=False),
    "was frozen when": unfreeze,
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_callback_is_refused_before_the_update(procs, start, tmp_path, cause):
    def load():
        model = start()
        model.transformer.wpe.requires_grad_(False)
        return model

    mistake = At("on_pre_optimizer_step", lambda _, *given: MISTAKES[cause](*given))
    given = {"model_init": load, "callbacks": [mistake], "strategy": Strategy(data=2)}
    given |= {"optimizer_cls_and_kwargs": (Scaled, {"lr": 0.1})}
    trainer = frameworks.stock_trainer(arguments(tmp_path), Trainer, procs=procs, **given)
    with pytest.raises(ValueError, match=cause):
        trainer.train()
    name = "transformer.ln_f.weight"
    assert torch.equal(trainer.parallel.state_dict().get()[name], start().get_parameter(name))
    trainer.close()


# Models, each with accumulated batches of unequal sizes

LAYERS = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
LAYERS |= {"num_attention_heads": 4, "initializer_range": 0.2}
BERT = LAYERS | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
T5 = {"vocab_size": 40, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 4}
T5 |= {"dropout_rate": 0, "decoder_start_token_id": 0}
ROUTED = LAYERS | {"num_key_value_heads": 2, "num_local_experts": 4, "router_aux_loss_coef": 0.5}
ROUTED |= {"output_router_logits": True}
RESNET = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"}


def labelled(**makers):
    def collate(items):
        batch = pad(items)
        del batch["labels"]
        return batch | {key: make(batch["attention_mask"].sum(1)) for key, make in makers.items()}

    return collate


def pictures(items):
    sizes = torch.tensor([each["input_ids"].sum() for each in items])
    pixels = (sizes[:, None] * torch.arange(3 * 16 * 16.0).sqrt()).sin().view(-1, 3, 16, 16)
    return {"pixel_values": pixels, "labels": sizes % 2}


MODELS = {
    "LlamaForCausalLM": (LAYERS, pad),
    "BertForMaskedLM": (BERT, pad),
    "BertForTokenClassification": (BERT | {"num_labels": 40}, pad),
    "BertForSequenceClassification": (BERT, labelled(labels=lambda n: n % 2)),
    "BertForQuestionAnswering": (
        BERT,
        labelled(start_positions=lambda n: n % 2, end_positions=lambda n: n - 1),
    ),
    "T5ForConditionalGeneration": (T5, pad),
    "MixtralForCausalLM": (ROUTED, pad),
    "ResNetForImageClassification": (RESNET, pictures),
}


@pytest.mark.parametrize("strategy", ["data", "shard", "tensor", "pipeline"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_accumulates_as_in_the_stock_one(compare, tmp_path, name, strategy):
    kind, (config, collate) = getattr(transformers, name), MODELS[name]
    torch.manual_seed(0)
    load = pretrained(kind(kind.config_class(**config)), tmp_path / "start")
    given = {"model_init": load, "data_collator": collate}
    given |= {"compute_metrics": None}
    settings = {"gradient_accumulation_steps": 2, "remove_unused_columns": False}
    compare(settings, lambda: given, Strategy(**{strategy: 2}, micro_batches=1))


def test_a_real_model_trains_as_in_the_stock_one(procs, tmp_path):
    def load():
        name = "distilbert/distilbert-base-uncased"
        dropouts = {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0, "n_layers": 1}
        return transformers.AutoModelForSequenceClassification.from_pretrained(name, **dropouts)

    try:
        load()
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    args = arguments(tmp_path, learning_rate=1e-3, gradient_accumulation_steps=2, optim="sgd")
    given = {"model_init": load, "data_collator": labelled(labels=lambda n: n % 2)}
    stock = frameworks.stock_trainer(args, **given)
    ours = frameworks.stock_trainer(args, Trainer, procs=procs, strategy=Strategy(shard=2), **given)
    for each in stock, ours:
        each.train()
        each.evaluate()
    frameworks.assert_same_history(ours, stock)
    frameworks.assert_same(ours.model.state_dict(), stock.model.state_dict())
    ours.close()
