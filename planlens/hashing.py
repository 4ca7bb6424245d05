"""Digests and seeds that are the same in every process."""

import hashlib
import json


def digest(*parts: object) -> str:
    """A short hex digest of bytes and JSON-like values."""
    state = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=str).encode()
        state.update(len(data).to_bytes(8, "big") + data)
    return state.hexdigest()[:24]


def derive_seed(*parts: object) -> int:
    return int(digest(*parts)[:15], 16)
