"""This module has small mixtures of experts: Transformers' own, and ones as users write them."""

import functools

import torch
from models import VOCABULARY, Attention, Case, adamw, gpt_batch, llama_batch, token_loss
from torch import nn

from monarch.parallel import sum_batch

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
_SETTINGS = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        **dict.fromkeys(["kv_lora_rank", "q_lora_rank"], 16),
        **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
        **dict.fromkeys(["n_group", "topk_group"], 1),
    },
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 32},
}


def transformer(kind, **changes):
    import transformers

    config = transformers.CONFIG_MAPPING[kind](**_SIZES | _SETTINGS[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


class Mixture(nn.Module):
    """Its last expert never gets a token. A bias balances the others, as in DeepSeek-V3."""

    def __init__(self, width, balances):
        super().__init__()
        self.router, self.shared = nn.Linear(width, 4), nn.Linear(width, width)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 24), nn.GELU(), nn.Linear(24, width)) for _ in range(4)
        )
        self.register_buffer("bias", torch.tensor([0, 0, 0, -100.0]))
        self.balances = balances

    def forward(self, x):
        tokens = x.reshape(-1, x.shape[-1])
        scores = self.router(tokens).sigmoid()
        chosen = (scores + self.bias).topk(2).indices
        result = self.shared(tokens)
        for number, expert in enumerate(self.experts):
            rows = torch.where((chosen == number).any(1))[0]
            if len(rows):
                result = result.index_add(
                    0, rows, expert(tokens[rows]) * scores[rows, number, None]
                )
        if self.training and self.balances:
            load = sum_batch(torch.bincount(chosen.flatten(), minlength=4)).float()
            self.bias += 0.05 * (load[:3].mean() - load).sign()
        return result.view(x.shape)


class MixtureLayer(nn.Module):
    def __init__(self, width, balances):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.mixture = Attention(width, 4), Mixture(width, balances)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mixture(self.norm2(x))


def listed(balances=False):
    layers = (MixtureLayer(16, balances) for _ in range(3))
    return nn.Sequential(nn.Embedding(VOCABULARY, 16), *layers, nn.Linear(16, VOCABULARY))


MIXTURES = {
    kind: Case(functools.partial(transformer, kind), llama_batch, {"optimizer": adamw, "clip": 1})
    for kind in _SETTINGS
} | {"listed": Case(listed, gpt_batch, {"optimizer": adamw, "loss": token_loss})}
