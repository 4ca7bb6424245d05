"""Where things are in a Hugging Face model, and which short cuts are safe on it."""

import functools
import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers import DynamicCache, PretrainedConfig

from planlens.errors import PlanlensError
from planlens.layers import EMBED, FINAL_NORM
from planlens.models.engine.jobs import FINAL, SITES
from planlens.models.engine.types import Keywords, Setup, Tap
from planlens.models.local import internals
from planlens.prompts.tree import Sharing

if TYPE_CHECKING:  # importing it takes seconds
    from transformers import PreTrainedModel

# The architectures that the tests show to obey our mask and position ids, sliding windows included.
# A self-check cannot stand in for this list: a window or a chunked attention only bites on long input.
PACKABLE = frozenset(
    "gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text gpt2 gpt_neox gpt_oss granite llama mistral "  # noqa: SIM905
    "mixtral olmo2 olmo3 phi3 qwen2 qwen3 qwen3_moe smollm3".split()
)

_FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f", "embedding_norm", "layer_norm")
_ATTENTIONS = ("self_attn", "attn", "attention", "self_attention")
_MLPS = ("mlp", "feed_forward", "block_sparse_moe")
_PROJECTIONS = ("o_proj", "c_proj", "out_proj", "dense")


def best_sharing(config: PretrainedConfig) -> Sharing:
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    kinds = [part.get("rope_type") for part in (rope, *rope.values()) if isinstance(part, dict)]
    if {"dynamic", "longrope"} & {*kinds}:
        return "none"  # these rotate by the length of the pass, so a prefix's states depend on what follows
    masked = internals.attention_implementation(config) in (None, "eager", "sdpa")
    return "tree" if config.model_type in PACKABLE and masked else "paths"


def attention_windows(config: PretrainedConfig) -> dict[str, int | None]:
    """For each kind of attention layer, how far back it looks. None is all the way."""
    window = getattr(config, "sliding_window", None)
    if config.model_type in ("mistral", "mixtral", "phi3", "qwen3_moe"):  # one mask for every layer
        return {"all": window}
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return {"full_attention": None, "sliding_attention": window}
    return {"all": None}


@dataclass(frozen=True)
class Anatomy:
    """Dotted paths of modules. Those inside a block are relative to it, and None where it has none."""

    embed: str
    blocks: str
    count: int
    final_norm: str
    unembed: str
    inner: dict[str, str | None]
    mlp: str | None
    forward_options: Keywords

    @classmethod
    def of(cls, model: "PreTrainedModel") -> "Anatomy":
        count = model.config.get_text_config().num_hidden_layers
        modules = dict(model.named_modules())
        stacks = [
            path
            for path, module in modules.items()
            if isinstance(module, nn.ModuleList) and len(module) == count
            if "vision" not in path and "audio" not in path
        ]
        parent = stacks[0].rpartition(".")[0] if stacks else ""
        norm = _child(modules[parent], _FINAL_NORMS)
        paths = {id(module): path for path, module in modules.items()}
        embed = paths.get(id(model.get_input_embeddings()))
        unembed = paths.get(id(model.get_output_embeddings()))
        if not stacks or norm is None or embed is None or unembed is None:
            raise PlanlensError(
                f"cannot find the blocks, final norm and output layer of {type(model).__name__}: "
                "planlens reads decoder-only language models (AutoModelForCausalLM)"
            )
        block = modules[stacks[0]][0]
        attention = _child(block, _ATTENTIONS)
        mlp = _child(block, _MLPS)
        projection = _child(getattr(block, attention), _PROJECTIONS) if attention else None
        inner = {"attn_out": attention, "mlp_out": mlp, "heads": projection and f"{attention}.{projection}"}
        if hasattr(block, "post_feedforward_layernorm"):  # what is added to the residual is normed first
            inner |= {"attn_out": "post_attention_layernorm", "mlp_out": "post_feedforward_layernorm"}
        # Logits at one position only. Given a number and not a tensor, Gemma 4 would drop the other positions
        # from its later blocks, and nnsight would take our masks apart as if they were a batch's.
        trims = "logits_to_keep" in inspect.signature(type(model).forward).parameters
        options = {"logits_to_keep": torch.tensor([0])} if trims else {}
        return cls(embed, stacks[0], count, f"{parent}.{norm}", unembed, inner, mlp, options)

    def locate(self, tap: Tap) -> tuple[str, str]:
        """The module whose `input` or `output` a tap reads."""
        site, layer = tap
        if layer == EMBED:
            return f"{self.blocks}.0", "input"
        if layer == FINAL_NORM:
            return self.final_norm, "output"
        if site == "resid":
            return f"{self.blocks}.{layer}", "output"
        return f"{self.blocks}.{layer}.{self.inner[site]}", "input" if site == "heads" else "output"

    @functools.cached_property
    def _places(self) -> dict[Tap, tuple[str, str]]:
        taps: list[Tap] = [(site, layer) for site in SITES for layer in range(self.count)]
        return {tap: self.locate(tap) for tap in [*taps, ("resid", EMBED), FINAL]}

    def setup(self, config: PretrainedConfig, dtype: torch.dtype, device: torch.device | str) -> Setup:
        text = config.get_text_config()
        scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        return {
            "dtype": dtype,
            "device": str(device),
            "windows": attention_windows(text),
            "cache_class": DynamicCache,
            "forward_options": self.forward_options,
            "heads": getattr(text, "num_attention_heads", 1),
            "normed": self.inner["attn_out"] == "post_attention_layernorm",
            "write_scale": 1.0,
            "places": self._places,
            "embed": self.embed,
            "blocks": self.blocks,
            "final_norm": self.final_norm,
            "unembed": self.unembed,
            "logit_scale": scale,
            "logit_cap": getattr(text, "final_logit_softcapping", None),
        }


def _child(module: nn.Module, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if isinstance(getattr(module, name, None), nn.Module)), None)
