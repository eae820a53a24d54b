"""Small forms of Transformers' architectures, each with a batch as its users would give one."""

import functools
import inspect
import re
from dataclasses import dataclass, field

import torch
import transformers

VOCABULARY = 96

#: Each is set where a configuration has it.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size", "emb_dim"], 32),
    **dict.fromkeys(["word_embed_proj_dim", "projection_dim", "pooler_hidden_size"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "n_inner", "hidden_dim"], 64),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"], 64),
    **dict.fromkeys(["intermediate_size_mlp", "shared_intermediate_size"], 64),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["head_dim", "d_kv"], 8),
    **dict.fromkeys(["max_position_embeddings", "n_positions"], 64),
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "sliding_window": 6,
    "image_size": 16,
    "patch_size": 4,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
    "initializer_range": 0.1,
}
_NOISE = "dropout", "pdrop", "layerdrop", "drop_path", "jitter", "mask_time_prob", "drop_rate"
#: These settings stay at real widths: the depth, and what must suit the batch.
_NO_WIDTH = re.compile(
    "layers?$|layer_|first_k|image_size|window_size|mel_bins|source_positions|token_id|kernels|dtype|"
    "per_tok|mask_time"
)


def _padded(rows, length, generator):
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    lengths = torch.randint(4, length + 1, (rows, 1), generator=generator)
    lengths[0] = length
    mask = torch.arange(length) < lengths
    return ids * mask, mask.long(), ids.masked_fill(~mask, -100)


def text(rows, generator):
    ids, mask, labels = _padded(rows, 10, generator)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def translation(rows, generator):
    return text(rows, generator) | {"labels": _padded(rows, 7, generator)[2]}


def sentences(rows, generator):
    return text(rows, generator) | {"labels": torch.randint(2, (rows,), generator=generator)}


def images(rows, generator, size=16, dtype=torch.float32):
    pixels = torch.randn(rows, 3, size, size, generator=generator, dtype=dtype)
    return {"pixel_values": pixels, "labels": torch.randint(2, (rows,), generator=generator)}


def waves(rows, generator):
    values = torch.randn(rows, 400, generator=generator)
    return {"input_values": values, "labels": _padded(rows, 7, generator)[2]}


def spectra(rows, generator):
    features = torch.randn(rows, 8, 32, generator=generator)
    return {"input_features": features, "labels": _padded(rows, 7, generator)[2]}


@dataclass
class Architecture:
    name: str
    task: str
    batch: object
    settings: dict = field(default_factory=dict)

    def build(self, real_widths=False):
        """In training mode, but with no dropout, so that two runs can be compared."""
        kind = transformers.CONFIG_MAPPING[self.name]
        defaults = {
            name: each.default for name, each in inspect.signature(kind).parameters.items()
        } | vars(kind())
        still = {
            name: 0.0
            for name, value in defaults.items()
            if isinstance(value, float) and any(word in name for word in _NOISE)
        }
        small = {
            name: value
            for name, value in SMALL.items()
            if name in defaults and not isinstance(defaults[name], list | tuple)
        }
        settings = small | still | self.settings
        if real_widths:
            kept = {"swin": {"depths", "num_heads"}}.get(self.name, set())
            kept |= {"vocab_size"} if self.task == "CTC" else set()
            settings = {k: v for k, v in settings.items() if k in kept or _NO_WIDTH.search(k)}
        config = kind(**settings)
        return getattr(transformers, f"AutoModelFor{self.task}").from_config(config).train()


def _each(task, batch, names, **special):
    found = {name: {} for name in names.split()} | special
    return [Architecture(name, task, batch, settings) for name, settings in found.items()]


_LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 4}
_WAVES = {
    "conv_dim": (8, 8),
    "conv_stride": (4, 2),
    "conv_kernel": (8, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_LARGER = functools.partial(images, size=32)

GROUPS = {
    "dense": _each(
        "CausalLM",
        text,
        """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox gpt_bigcode opt
        bloom olmo olmo2 granite cohere starcoder2 stablelm smollm3 glm4 xglm biogpt""",
        gptj={"rotary_dim": 4},
        falcon={"ffn_hidden_size": 64},
    ),
    "experts": _each(
        "CausalLM",
        text,
        "mixtral qwen2_moe qwen3_moe olmoe granitemoe granitemoeshared phimoe gpt_oss llama4_text",
        glm4_moe={"first_k_dense_replace": 1},
        deepseek_v2=_LATENT,
        deepseek_v3=_LATENT,
    ),
    "hybrids": _each(
        "CausalLM",
        text,
        "mamba falcon_mamba minimax",
        mamba2={"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 4},
        jamba={
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "mamba_d_state": 4,
            "use_mamba_kernels": False,
        },
        bamba=_MAMBA | {"attn_layer_indices": [1]},
        granitemoehybrid=_MAMBA | {"layer_types": ["mamba", "attention"]},
        lfm2={"layer_types": ["conv", "full_attention"]},
        qwen3_next={
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "encoders": [
        *_each("MaskedLM", text, "bert roberta distilbert albert electra mpnet"),
        *_each("MaskedLM", text, "", modernbert={"cls_token_id": 1, "sep_token_id": 2}),
        *_each("SequenceClassification", sentences, "xlm-roberta deberta-v2"),
        *_each(
            "Seq2SeqLM", translation, "mt5 bart pegasus m2m_100", t5={"decoder_start_token_id": 0}
        ),
    ],
    "vision": [
        *_each("ImageClassification", images, "vit ijepa beit dinov2"),
        *_each(
            "ImageClassification",
            _LARGER,
            "",
            resnet=_STAGES | {"embedding_size": 8},
            regnet=_STAGES | {"embedding_size": 8, "groups_width": 4},
            convnext=_STAGES | {"num_stages": 2},
            swin={
                "embed_dim": 16,
                "depths": [1, 1],
                "num_heads": [2, 4],
                "window_size": 4,
                "image_size": 32,
            },
        ),
        # Its 27 batch norms magnify the rounding of float32 past any useful tolerance.
        Architecture(
            "mobilenet_v1",
            "ImageClassification",
            functools.partial(images, size=32, dtype=torch.float64),
            {"depth_multiplier": 0.125, "image_size": 32, "dtype": torch.float64},
        ),
    ],
    "speech": [
        *_each(
            "CTC",
            waves,
            "",
            wav2vec2=_WAVES | {"ctc_loss_reduction": "mean"},
            hubert=_WAVES,
            wavlm=_WAVES,
            **{"wav2vec2-conformer": _WAVES | {"conv_depthwise_kernel_size": 3}},
        ),
        *_each(
            "SpeechSeq2Seq",
            spectra,
            "",
            whisper={"num_mel_bins": 8, "max_source_positions": 16, "max_target_positions": 16},
        ),
    ],
}
ARCHITECTURES = {each.name: each for group in GROUPS.values() for each in group}
