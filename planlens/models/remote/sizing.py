"""How much memory a pass needs, from a model's config alone."""

from dataclasses import dataclass

import torch
from transformers import PretrainedConfig

from planlens.models.local import internals
from planlens.models.local.checkpoint import skeleton_of


@dataclass(frozen=True)
class Sizes:
    """All in bytes, unless named as a count."""

    number: int
    weights: int
    per_token: int  # the activations alive at once in one block
    cache_per_token: int
    eager_heads: int  # a count; 0 where attention is fused and builds no matrix of scores

    @classmethod
    def of(cls, config: PretrainedConfig, precision: str) -> "Sizes":
        skeleton = skeleton_of(config)
        text = config.get_text_config()
        number = getattr(torch, precision).itemsize
        width = text.hidden_size
        heads = getattr(text, "num_attention_heads", 1)
        inner = getattr(text, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * width
        key_width = (getattr(text, "num_key_value_heads", None) or heads) * (
            getattr(text, "head_dim", None) or width // heads
        )
        return cls(
            number=number,
            weights=number * sum(weight.numel() for weight in skeleton.parameters()),
            per_token=number * (3 * inner + 8 * width),
            cache_per_token=number * 2 * (text.num_hidden_layers * key_width + width),
            eager_heads=heads * (internals.attention_implementation(skeleton.config) == "eager"),
        )

    def for_pass(self, tokens: int, keys: int) -> int:
        """A pass of `tokens` that attend to `keys`, themselves included."""
        per_pair = self.number + 3 + self.eager_heads * (2 * self.number + 4)  # the mask, and the scores
        return tokens * self.per_token + keys * self.cache_per_token + tokens * keys * per_pair

    @property
    def server_headroom(self) -> int:
        """NDIF gives a replica its weights, 15% more and 500 MiB."""
        return int(0.15 * self.weights) + 500 * 2**20
