"""More models and checkpoints under Hugging Face's and Lightning's trainers."""

import functools
import sys

import cloudpickle
import frameworks
import models
import pytest
import tokenizers
import torch
import transformers
from frameworks import (
    arguments,
    assert_same,
    assert_same_fit,
    assert_same_history,
    fit,
    model_parallel,
    stock_trainer,
    texts,
)

cloudpickle.register_pickle_by_value(sys.modules[__name__])

procs, on_ranks, our_trainer = frameworks.procs, frameworks.on_ranks, frameworks.our_trainer


def gpt2():
    """Its matrices are transposed, and their rows do not divide evenly."""
    sizes = {"vocab_size": 42, "n_embd": 24, "n_layer": 2, "n_head": 4, "n_inner": 42}
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    tokens = {"n_positions": 16, "bos_token_id": 1, "eos_token_id": 1, "initializer_range": 0.2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes | dropouts | tokens))


def bert():
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 32, "num_labels": 3}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 4}
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(**sizes | layers | dropouts)
    return transformers.BertForSequenceClassification(config)


@pytest.mark.parametrize(("is_distributed", "later"), [(True, (1, 4)), (False, (4, 1))])
def test_lightning_resumes_fused_and_tied_weights_on_another_mesh(
    on_ranks, tmp_path, is_distributed, later
):
    build = functools.partial(models.GPT, layers=2)
    strategy = model_parallel(2, 2, save_distributed_checkpoint=is_distributed)
    ranks = on_ranks(fit, build, strategy, tmp_path / "first", 1)
    assert [[*each["shares"].values()] for each in ranks] == [[1 / 4] * 8] * 4
    last = tmp_path / "first" / "last"
    ranks = on_ranks(fit, build, model_parallel(*later), tmp_path, 2, last)
    assert_same_fit(ranks, fit(build, None, tmp_path / "alone"), first=2)


@pytest.mark.parametrize("build", [gpt2, frameworks.lora])
def test_lightning_resumes_uneven_shards_and_adapters(on_ranks, tmp_path, build):
    on_ranks(fit, build, model_parallel(2, 2), tmp_path / "first", 1)
    ranks = on_ranks(fit, build, model_parallel(4, 1), tmp_path, 2, tmp_path / "first" / "last")
    assert_same_fit(ranks, fit(build, None, tmp_path / "alone"), first=2)


@pytest.mark.parametrize("optim", ["adamw_torch", "sgd"])
def test_a_classifier_trains_with_a_tokenizer_and_a_plateau_schedule(our_trainer, tmp_path, optim):
    words = tokenizers.models.WordLevel({"pad": 0, "end": 1, "other": 2}, "other")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="pad", eos_token="end"
    )
    inputs = [{"input_ids": each["input_ids"].tolist()} for each in texts(20, 0)]
    data = [each | {"label": number % 3} for number, each in enumerate(inputs)]
    given = {"model_init": bert, "train_dataset": data, "eval_dataset": data[:7]}
    given |= {"data_collator": None, "processing_class": tokenizer}
    settings = {"optim": optim, "gradient_accumulation_steps": 2, "metric_for_best_model": "loss"}
    settings |= {"eval_on_start": True, "eval_strategy": "steps"}
    settings |= {"lr_scheduler_type": "reduce_lr_on_plateau"}
    settings |= {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9}}
    stock = stock_trainer(arguments(tmp_path, **settings), **given)
    ours = our_trainer(arguments(tmp_path, **settings), **given)
    stock.train()
    ours.train()
    assert_same_history(ours, stock)
    assert ours.lr_scheduler.get_last_lr()[0] < ours.args.learning_rate
    torch.testing.assert_close(*(each.predict(inputs[:5]).predictions for each in (ours, stock)))
    ours.save_model()
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert_same(loaded.state_dict(), stock.model.state_dict())
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert loaded.config.eos_token_id == saved.eos_token_id == 1
