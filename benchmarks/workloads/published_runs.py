"""These are training runs whose publishers gave a plan and a speed. None was run here.

docs/performance.md names the sources.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from monarch.parallel import Cluster, Strategy

#: The planner's constants were fitted on the runs of these sources, and on no others.
FITTED_ON = {"LLM Foundry", "Megatron-LM"}


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    source: str
    config: Callable[[], Any]
    cluster: Cluster
    rows: int
    length: int
    strategy: Strategy
    seconds: float

    def job(self, strategy: Strategy | None = None) -> dict[str, Any]:
        """Returns the arguments of `monarch.parallel.plan`."""
        config, tokens = self.config(), torch.zeros(1, self.length, dtype=torch.int64)
        tokens = tokens.expand(self.rows, self.length)
        return {
            "build_model": lambda: hf.AutoModelForCausalLM.from_config(config),
            "on": self.cluster,
            "sample": {"input_ids": tokens, "labels": tokens},
            "optimizer": lambda parameters: torch.optim.AdamW(parameters),
            "strategy": dataclasses.replace(strategy or self.strategy, precision="bfloat16"),
        }


def llama(layers: int, width: int, hidden: int) -> Callable[[], Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden}
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": 8}
    return functools.partial(hf.LlamaConfig, vocab_size=128256, **sizes | heads)


def gpt(layers: int, width: int, words: int) -> Callable[[], Any]:
    """GPT-NeoX stands in for MPT and for Megatron's GPT, whose shapes it has."""
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width}
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    options = {"num_attention_heads": width // 128, "rope_parameters": rope}
    return functools.partial(hf.GPTNeoXConfig, vocab_size=words, **sizes | options)


def h100(count: int) -> Cluster:
    return Cluster.of(f"{count // 8}x8xH100")


def capped_h100(count: int) -> Cluster:
    """TorchTitan's H100s have 96 GB at 2.4 TB/s. Their cap of 500 W is not modelled."""
    cluster = h100(count)
    first = cluster.devices[0]
    changes = {"memory": first.memory * 95 / 79.6, "bandwidth": first.bandwidth * 2.4 / 3.35}
    devices = [dataclasses.replace(each, **changes) for each in cluster.devices]  # type: ignore[arg-type]
    return dataclasses.replace(cluster, devices=devices)


LLAMA_8B, LLAMA_70B = llama(32, 4096, 14336), llama(80, 8192, 28672)
LLAMA_405B = llama(126, 16384, 53248)
MPT_7B, MPT_30B, MPT_70B = (gpt(*each, 50368) for each in ((32, 4096), (48, 7168), (80, 8192)))
QWEN3_30B = functools.partial(hf.Qwen3MoeConfig, num_hidden_layers=48, head_dim=128)


def _megatron_seconds(layers: int, width: int, rows: int, gpus: int, tflops: float) -> float:
    """Megatron-LM gives FLOP/s, which it counts by this formula, with whole attention."""
    per_token = 72 * layers * width**2 + 12 * layers * width * 4096 + 6 * width * 131072
    return per_token * rows * 4096 / (gpus * tflops * 1e12)


S = Strategy
_FSDP = {"reshard": True, "micro_batches": 1}
_TITAN_405B = {"shard": 8, "tensor": 8, "pipeline": 8, "recompute": True}
_META = {"tensor": 8, "pipeline": 16, "interleave": 8}
# fmt: off
RUNS = [
    Run("Llama 3.1 8B on 8", "TorchTitan", LLAMA_8B, capped_h100(8), 16, 8192,
        S(shard=8, recompute="selective", **_FSDP), 2.84),
    Run("Llama 3.1 8B on 128", "TorchTitan", LLAMA_8B, capped_h100(128), 256, 8192,
        S(shard=128, recompute="selective", **_FSDP), 2.92),
    Run("Llama 3.1 8B on 64", "TorchTitan", LLAMA_8B, capped_h100(64), 96, 8192,
        S(shard=8, tensor=8, recompute="selective", **_FSDP), 2.81),
    Run("Llama 3.1 70B on 256", "TorchTitan", LLAMA_70B, capped_h100(256), 512, 8192,
        S(shard=32, tensor=8, recompute=True, **_FSDP), 27.4),
    Run("MPT 7B on 8", "LLM Foundry", MPT_7B, h100(8), 48, 2048,
        S(shard=8, recompute=False, **_FSDP), 1.15),
    Run("MPT 7B on 512", "LLM Foundry", MPT_7B, h100(512), 3072, 2048,
        S(shard=512, recompute=False, **_FSDP), 1.27),
    Run("MPT 7B on 8, 64k tokens", "LLM Foundry", MPT_7B, h100(8), 16, 65536,
        S(shard=8, micro_batches=2, recompute=True, reshard=True), 67.0),
    Run("MPT 7B on 8 A100s", "LLM Foundry", MPT_7B, Cluster.of("8xA100"), 96, 2048,
        S(shard=8, micro_batches=2, recompute=False, reshard=True), 5.30),
    Run("MPT 30B on 8", "LLM Foundry", MPT_30B, h100(8), 504, 2048,
        S(shard=8, micro_batches=21, recompute=True, reshard=True), 64.5),
    Run("MPT 70B on 64", "LLM Foundry", MPT_70B, h100(64), 2048, 2048,
        S(shard=64, micro_batches=4, recompute=True, reshard=True), 63.1),
    Run("GPT 32B on 384", "Megatron-LM", gpt(48, 7168, 131072), h100(384), 192, 4096,
        S(shard=48, tensor=8), _megatron_seconds(48, 7168, 192, 384, 459.6)),
    Run("GPT 177B on 2,304", "Megatron-LM", gpt(96, 12288, 131072), h100(2304), 1152, 4096,
        S(shard=48, tensor=8, pipeline=6, interleave=None),
        _megatron_seconds(96, 12288, 1152, 2304, 432.8)),
    Run("Llama 3 405B on 8,192", "Meta", LLAMA_405B, h100(8192), 2048, 8192,
        S(shard=64, **_META), 12.05),
    Run("Llama 3 405B on 16,384", "Meta", LLAMA_405B, h100(16384), 2048, 8192,
        S(shard=128, **_META), 6.45),
    Run("Llama 3 70B on 64", "NeMo Automodel", LLAMA_70B, h100(64), 128, 8192,
        S(shard=32, context=2, micro_batches=4, recompute=True), 18.90),
    Run("Llama 3.1 405B on 512, 1F1B", "TorchTitan", LLAMA_405B, capped_h100(512), 256, 8192,
        S(micro_batches=8, **_TITAN_405B), 41.0),
    Run("Llama 3.1 405B on 512, interleaved", "TorchTitan", LLAMA_405B, capped_h100(512), 256, 8192,
        S(micro_batches=8, interleave=2, **_TITAN_405B), 32.0),
    Run("Llama 3.1 8B on 8, 256k tokens", "TorchTitan", LLAMA_8B, capped_h100(8), 1, 262144,
        S(context=8, recompute=True, **_FSDP), 59.8),
    Run("Qwen3 30B-A3B on 8", "NeMo Automodel", QWEN3_30B, h100(8), 512, 4096,
        S(expert=8, micro_batches=16, recompute=True), 21.77),
    Run("gpt-oss 120B on 64", "NeMo Automodel", hf.GptOssConfig, h100(64), 512, 4096,
        S(expert=64, micro_batches=4), 4.30),
    Run("DeepSeek-V3 on 256", "NeMo Automodel", hf.DeepseekV3Config, h100(256), 512, 4096,
        S(expert=64, pipeline=4, interleave=8, micro_batches=8, recompute=True), 8.18),
]
# fmt: on

#: The ratio of the times within each of these pairs tests one effect alone.
PAIRS = [
    ("Llama 3.1 8B on 128", "Llama 3.1 8B on 8"),
    ("MPT 7B on 512", "MPT 7B on 8"),
    ("Llama 3.1 405B on 512, 1F1B", "Llama 3.1 405B on 512, interleaved"),
    ("Llama 3 405B on 8,192", "Llama 3 405B on 16,384"),
]
