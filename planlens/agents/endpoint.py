"""A model behind an OpenAI-compatible chat endpoint. It gives text, and no hidden states."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import numpy as np

from planlens.agents.calls import Answer, ContextFull, Fault, Server, Write
from planlens.episodes.grammar import after_reasoning
from planlens.errors import PlanlensError
from planlens.models.hub import load_tokenizer
from planlens.prompts.template import Chat, Template, as_text

_TOO_LONG = re.compile(
    r"context.{0,20}(length|size|window)|(prompt|input|request).{0,20}too long|maximum.{0,30}tokens", re.IGNORECASE
)
_PASSING = {408, 409, 425, 429}
_FIRST_WAIT, _LONGEST_WAIT = 1.0, 120.0  # seconds


class Endpoint(Server):
    """A chat model at `url`, such as `http://127.0.0.1:8000/v1`.

    Args:
        api_key: By default `PLANLENS_API_KEY`. It is never printed or stored.
        timeout: Seconds to wait for one reply.
        retries: Further tries after a rate limit, a timeout, a server's error or an empty reply.
        concurrency: Requests in flight at once.
        tokenizer: A name, a folder or a tokenizer. Only a budget in tokens needs it.
        alternate: Make user and assistant turns alternate, for servers that refuse anything else.
        options: Further fields for each request. One set to None is left out.
    """

    has_states = False

    def __init__(
        self,
        url: str,
        model: str,
        *,
        api_key: str | None = None,
        timeout: float = 120.0,
        retries: int = 5,
        concurrency: int = 8,
        tokenizer: Any = None,
        alternate: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        try:
            parsed = httpx.URL(url)
            if not (re.match(r"https?://[^/\s]+", url) and parsed.host and 0 <= (parsed.port or 0) < 2**16):
                raise httpx.InvalidURL("one starts with http:// or https://, and has a host and a port under 65536")
        except (httpx.InvalidURL, ValueError) as error:
            raise PlanlensError(
                f"cannot use this endpoint's address ({error}): write it as in http://127.0.0.1:8000/v1"
            ) from None
        self._url = parsed.copy_with(path=parsed.path.rstrip("/").removesuffix("/chat/completions"))
        self.url, self.name = str(self._url.copy_with(username=None, password=None, query=None)), model
        self._key = (api_key or os.environ.get("PLANLENS_API_KEY") or "").strip()
        self._timeout, self._retries, self._concurrency = timeout, retries, concurrency
        self._alternate, self._options, self._has_answered = alternate, dict(options or {}), False
        named = isinstance(tokenizer, str | os.PathLike)
        self.template = (
            None if tokenizer is None else Template(load_tokenizer(str(tokenizer), None) if named else tokenizer)
        )

    def __repr__(self) -> str:
        return f"Endpoint({self.url!r}, {self.name!r})"

    def provenance(self) -> dict[str, Any]:
        options = self._options | {"alternate": self._alternate}
        known = self.template.provenance() if self.template else {}
        return known | {"model": self.name, "backend": "endpoint", "host": self.url, "config": options}

    _identity = provenance

    def count(self, chat: Chat) -> int:
        if self.template is None:
            raise PlanlensError("counting an endpoint's tokens needs its tokenizer: give tokenizer= or --tokenizer")
        return self.template.count(chat)

    def answer(self, calls: Sequence[Any]) -> Sequence[Answer | Fault]:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        with httpx.Client(headers=headers, timeout=self._timeout) as client:
            pool = ThreadPoolExecutor(self._concurrency)
            try:
                return list(pool.map(lambda call: self._ask(client, call), calls))
            finally:
                pool.shutdown(cancel_futures=True)

    def _ask(self, client: httpx.Client, call: Write) -> Answer | Fault:
        body = {"model": self.name, "messages": self._turns(call.chat), "seed": call.seed % 2**31}
        body |= {"max_tokens": call.decoding.max_new_tokens, "temperature": call.decoding.temperature}
        body = {key: value for key, value in (body | self._options).items() if value is not None}
        url, wait = self._url.copy_with(path=self._url.path.rstrip("/") + "/chat/completions"), 0.0
        result: Answer | Fault = Fault("it was never asked")
        for attempt in range(self._retries + 1):
            time.sleep(min(wait, _LONGEST_WAIT))
            wait = _FIRST_WAIT * 2**attempt
            try:
                response = client.post(url, json=body)
            except httpx.TransportError as error:
                if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) and not self._has_answered:
                    raise PlanlensError(f"cannot reach {self.url}: start the server, or check its address") from None
                result = Fault(f"no reply from {self.url} ({type(error).__name__})")
                continue
            said = f"{self.url} answered {response.status_code}: {self._without_key(response.text)[:200]}"
            if response.is_success:
                self._has_answered, result = True, _parsed(response, call, said)
                if isinstance(result, Answer) and (result.text or not result.finished):
                    break
            elif response.status_code not in (*_PASSING, 502, 503, 504) and _TOO_LONG.search(response.text):
                return ContextFull(said)
            elif response.status_code in _PASSING or response.is_server_error:
                result, wait = Fault(said), _retry_after(response, wait)
            elif response.status_code in (401, 403):
                raise PlanlensError(f"{self.url} refused the key: set PLANLENS_API_KEY, or give api_key=")
            elif self._has_answered:
                return Fault(said)
            else:
                raise PlanlensError(f"{said}. Check the model's name, and the address, which usually ends in /v1")
        return result

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "…") if self._key else text

    def _turns(self, chat: Chat) -> list[dict[str, str]]:
        turns: list[dict[str, str]] = []
        for message in chat.messages:
            role, text = "user" if message.role == "tool" else message.role, as_text(message)
            previous = turns[-1]["role"] if turns else "system"
            if self._alternate and turns and role == previous:
                turns[-1]["content"] += f"\n\n{text}"
                continue
            if self._alternate and (previous, role) == ("system", "assistant"):
                turns.append({"role": "user", "content": "…"})
            turns.append({"role": role, "content": text})
        return turns


def _parsed(response: httpx.Response, call: Write, said: str) -> Answer | Fault:
    try:
        data = response.json()
        choice, usage = data["choices"][0], data.get("usage") or {}
        text, decoding = (choice["message"]["content"] or "").strip(), call.decoding
        cut = replace(decoding, until=after_reasoning(decoding.until, False)).cut(text) if decoding.until else text
        tokens = [
            np.nan if usage.get(name) is None else float(usage[name]) for name in ("prompt_tokens", "completion_tokens")
        ]
    except (AttributeError, LookupError, TypeError, ValueError):
        return Fault(f"{said}, which is no chat completion")
    return Answer(tokens[0], tokens[1], cut, cut != text or choice.get("finish_reason") != "length")


def _retry_after(response: httpx.Response, otherwise: float) -> float:
    header = response.headers.get("Retry-After", "")
    try:
        return max(
            0.0, float(header) if header[:1].isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
        )
    except ValueError:
        return otherwise
