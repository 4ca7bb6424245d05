"""Sending a user's hooks and metrics to a server that has none of the user's code."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import nnsight

from planlens.errors import PlanlensError
from planlens.storage.identity import Identity


@contextlib.contextmanager
def sending(work: Sequence[Mapping[str, Any]]) -> Iterator[None]:
    """While `work` is serialized, the user's own modules go along as source, and a failure is explained."""
    functions = [edit["call"]["function"] for item in work for edit in item.get("edits", ()) if edit["call"]]
    functions += [metric for item in work for metric in item.get("metrics", ())]
    modules = Identity(list({id(function): function for function in functions}.values())).modules
    for name in modules & sys.modules.keys() - {"__main__"}:
        nnsight.register(sys.modules[name])
    try:
        yield
    except Exception as error:
        if not modules:
            raise
        raise PlanlensError(
            f"your hook or metric cannot be sent to the server ({type(error).__name__}: {str(error)[:200]}). It must "
            "be written in a file or a notebook, and use only torch and plain values: no lock, open file or model"
        ) from error
