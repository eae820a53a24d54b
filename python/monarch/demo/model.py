"""The demo's GPT predicts the next character, and can learn in a minute on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 64  # characters that the model sees at once
BATCH = 16  # windows of text per trainer and step

_WIDTH = 96
_LAYERS = 2
_SLOPES = (2.0, 1.0, 0.5, 0.06)  # one per attention head


def learning_rate(progress: float) -> float:
    """The rate rises over the first twentieth of a run, then falls to nearly nothing."""
    return 6e-3 * max(0.05, min(20 * progress, 1 - progress))


def _attention_bias() -> Tensor:
    """Hides the future and discounts the distant past (ALiBi).

    A short run learns much faster with this than with position embeddings.
    """
    distance = torch.arange(CONTEXT)[:, None] - torch.arange(CONTEXT)
    bias = -distance * torch.tensor(_SLOPES).view(1, -1, 1, 1)
    return bias.masked_fill(distance < 0, -torch.inf)


class TransformerBlock(nn.Module):
    """A transformer block is causal self-attention, and then a feed-forward network."""

    def __init__(self) -> None:
        super().__init__()
        self.bias = _attention_bias()
        self.project_in = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.project_out = nn.Linear(_WIDTH, _WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.ReLU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.project_in(x).unflatten(2, (3, len(_SLOPES), -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        bias = self.bias[..., : x.shape[1], : x.shape[1]].to(x.device)
        attended = functional.scaled_dot_product_attention(query, key, value, attn_mask=bias)
        x = x + self.project_out(attended.transpose(1, 2).flatten(2))
        output: Tensor = x + self.feed_forward(x)
        return output


class GPT(nn.Module):
    """This is a decoder-only transformer whose tokens are characters."""

    def __init__(self, alphabet_size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Embedding(alphabet_size, _WIDTH),
            *(TransformerBlock() for _ in range(_LAYERS)),
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, alphabet_size),
        )

    def forward(self, windows: Tensor) -> Tensor:
        """Returns the mean loss, in nats per character, over rows of CONTEXT + 1 tokens."""
        logits = self.layers(windows[:, :-1])
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    @torch.no_grad()
    def generate(self, prompt: list[int], length: int, temperature: float = 0.7) -> list[int]:
        tokens = list(prompt)
        for _ in range(length):
            logits = self.layers(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
            tokens.append(int(torch.multinomial((logits / temperature).softmax(0), 1)))
        return tokens[len(prompt) :]
