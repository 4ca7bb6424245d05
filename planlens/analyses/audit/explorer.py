"""The explorer: an audit as one interactive page, which needs no server and no network."""

import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2
import pandas as pd

from planlens.analyses.audit.case import Case
from planlens.analyses.audit.tracks import Track, tracks_of
from planlens.files import PathLike, write_atomically

EXPLORER = "explorer.html"

Node = list[Any]  # a span's number, and then its contents in order: texts and nodes


@dataclass(frozen=True, repr=False)
class Explorer:
    """One self-contained page. A notebook shows it, and `html` is its text."""

    html: str

    def __repr__(self) -> str:
        return f"Explorer({len(self.html):,} characters): call .save(path), or show it in a notebook"

    def save(self, path: PathLike) -> None:
        """Write the page to a file."""
        write_atomically(path, self.html.encode())

    def _repr_html_(self) -> str:
        look = 'style="width: 100%; height: 44rem; border: 1px solid #ccc"'
        return f'<iframe sandbox="allow-scripts" {look} srcdoc="{html.escape(self.html)}"></iframe>'


def explorer_of(
    cases: Mapping[str, Case],
    steps: pd.DataFrame,
    piece_steps: pd.DataFrame,
    actions: pd.DataFrame,
    provenance: Mapping[str, Any],
    signal: Any = None,
    scores: Any = None,
) -> Explorer:
    tracks = tracks_of({name: case.episode for name, case in cases.items()}, signal, scores)
    parts, pieces = (dict(list(table.groupby(["episode", "step"]))) for table in (steps, piece_steps))
    episodes = []
    for name, own_actions in actions.groupby("episode", sort=False):
        case = cases[name]
        lines = [
            _step(case, action, parts.get((name, action.step), steps[:0]), pieces.get((name, action.step)))
            for action in own_actions.itertuples()
        ]
        episodes.append({"parts": list(_parts(case)), "steps": lines, "tracks": _aligned(tracks[name], case)})
    files = resources.files("planlens.report").joinpath("explorer")
    template, style, script = (files.joinpath(f"explorer.{end}").read_text("utf-8") for end in ("html", "css", "js"))
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    names = list(actions["episode"].unique())
    page = environment.from_string(template).render(
        style=style, script=script, model=provenance["model"], names=names, episodes=episodes
    )
    return Explorer(page.encode(errors="replace").decode())


def _parts(case: Case) -> Iterator[dict[str, Any]]:
    children: dict[int, list[int]] = {}
    for span, piece in enumerate(case.pieces, len(case.parts)):
        children.setdefault(piece.part if piece.parent is None else len(case.parts) + piece.parent, []).append(span)

    def part_of(span: int) -> int:
        return span if span < len(case.parts) else case.pieces[span - len(case.parts)].part

    def node(span: int) -> Node:
        place = case.place(span)
        text = place.text(case.episode)
        inner = children.get(span, [])
        is_at_the_end = place.is_text and place.end == case.parts[part_of(span)].end
        if not inner:
            return [span, text.rstrip() if is_at_the_end else text]
        if not place.is_text:
            opening = f"{place.functions(case.episode)[0]['name']}\n" if len(place.calls) == 1 else ""
            return [span, opening, *(item for child in inner for item in (node(child), "\n"))][:-1]
        contents: Node = [span]
        at = 0
        for child in inner:
            contents += [text[at : case.place(child).start - place.start], node(child)]
            at = case.place(child).end - place.start
        return [item for item in (*contents, text[at:].rstrip() if is_at_the_end else text[at:]) if item != ""]

    for number, part in enumerate(case.parts):
        yield {"kind": part.kind, "step": part.step, "node": node(number)}


def _step(case: Case, action: Any, parts: pd.DataFrame, pieces: pd.DataFrame | None) -> dict[str, Any]:
    """`estimates` and `needs` are by span. A part that the step does not see has no estimate, not even null."""
    tables = [parts.set_index("part")]
    if pieces is not None:
        tables.append(pieces.set_index(pieces["piece"] + len(case.parts)))
    estimates = {span: _rounded(value) for table in tables for span, value in table["estimate"].items()}
    needs = [table["need"].dropna() for table in tables if "need" in table]
    line = {"step": int(action.step), "target": action.text, "logprob": _rounded(action.logprob)}
    line["reply"] = case.prompts[action.step].reply_text
    return line | {"estimates": estimates, "needs": {span: _rounded(x) for some in needs for span, x in some.items()}}


def _aligned(tracks: list[Track], case: Case) -> list[dict[str, Any]]:
    return [
        {
            "name": track.name,
            "values": [_rounded(track.values.get(step), 5) for step in case.prompts],
            "alarms": [step in track.alarms for step in case.prompts],
        }
        for track in tracks
    ]


def _rounded(value: float | None, digits: int = 3) -> float | None:
    return None if value is None or not abs(value) < float("inf") else round(float(value), digits)
