"""The real NDIF server on loopback, for the tests and the benchmarks."""

import contextlib
import json
import subprocess
from pathlib import Path
from unittest import mock

import httpx

HOST = "http://127.0.0.1:8001"
SCRIPTS = Path(__file__).parent / "ndif"


class Server:
    def start(self):
        subprocess.run(["bash", SCRIPTS / "up.sh"], check=True)

    def stop(self, how="TERM"):
        subprocess.run(["bash", SCRIPTS / "down.sh", how], check=True)

    @contextlib.contextmanager
    def path(self, name):
        """A server without keys trusts its clients. `sandbox` asks for the path that an ordinary key gets."""
        from nnsight.schema.request import RequestModel

        def untrusted(request):
            return json.dumps({**request.model_dump(), "trusted": False})

        with mock.patch.object(RequestModel, "metadata", untrusted) if name == "sandbox" else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def sharing(self, folder):
        """Lets a folder stand for a model's name. This server reads our disk, so it can run a tiny model from there."""
        name = str(folder)
        with (
            mock.patch("planlens.models.remote.model._refuse_folder"),
            mock.patch.dict("nnsight.modeling.huggingface._ID_CACHE", {name: name}),  # or nnsight asks the Hub
        ):
            yield


@contextlib.contextmanager
def running():
    """The server, stopped afterwards unless it was up already."""
    server = Server()
    try:
        was_up = httpx.get(f"{HOST}/connected").is_success
    except httpx.HTTPError:
        was_up = False
    try:
        if not was_up:
            server.start()
        yield server
    finally:
        if not was_up:
            server.stop()
