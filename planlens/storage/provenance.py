"""Which of a result's provenance decides whether two results are of one run. Devices and versions may differ."""

from collections.abc import Mapping
from typing import Any

from planlens.conditions.donors import NEAREST
from planlens.hashing import digest

_REPLAY = ("conditions", "layers", "site", "read", "behaviour", "keep_reasoning", "guard_after", "seed")
_MODEL = ("weights", "revision", "config", "precision", "hooks", "template", "template_options", "tokenizer")


def identity(provenance: Mapping[str, Any], settings_only: bool = False) -> dict[str, str]:
    """A digest of each deciding value. An analysis other than replay keeps its own under `settings`.

    Known weights identify a model wherever it was loaded from. Otherwise its name and revision do.
    """
    model = {*_MODEL} - {"revision"} if provenance.get("weights") else {*_MODEL, "model"}
    values = {key: provenance.get(key) for key in {*_REPLAY, *(() if settings_only else model)}}
    if provenance.get("donors", NEAREST) != NEAREST:  # the first release named its files without its rule
        values["donors"] = provenance["donors"]
    return {key: digest(value) for key, value in (values | provenance.get("settings", {})).items()}


def differences(a: Mapping[str, Any], b: Mapping[str, Any], settings_only: bool = False) -> list[str]:
    ours = identity(a, settings_only)
    theirs = identity(b, settings_only)
    return [key for key in sorted(ours | theirs) if ours.get(key, digest(None)) != theirs.get(key, digest(None))]
