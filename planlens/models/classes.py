"""Which of transformers' classes builds a checkpoint's language model."""

from typing import Any

import transformers
from transformers import PretrainedConfig


def model_class(config: PretrainedConfig) -> Any:
    """The Auto class for a config: a causal language model if there is one, or else the whole multimodal model.

    For a config that none of them knows, this is `AutoModelForCausalLM`, whose error lists those that it does.
    """
    candidates = [
        (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
        (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.AutoModelForImageTextToText),
        (transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING, transformers.AutoModelForMultimodalLM),
    ]
    return next((auto for known, auto in candidates if type(config) in known), transformers.AutoModelForCausalLM)
