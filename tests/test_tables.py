"""Parquet and Arrow files give the episodes that their rows give as JSON."""

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import planlens as pl


def record(number):
    def call(name, arguments):
        return {"role": "assistant", "content": None, "tool_calls": [{"id": name, "name": name, "args": arguments}]}

    messages = [
        {"role": "user", "content": f"Sow bed {number}."},
        call("read", {"path": "beds.csv"}),
        {"role": "tool", "content": '{"beds":  4}', "tool_call_id": "read"},
        call("sow", {"bed": number}),
        {"role": "tool", "content": None, "tool_call_id": "sow"},
    ]
    schemas = {"read": {"path": {"type": "string"}}, "sow": {"bed": {"type": "integer"}}}
    tools = [{"name": name, "parameters": {"properties": schema}} for name, schema in schemas.items()]
    return {"id": f"run-{number}", "reward": number / 2, "messages": messages, "tools": tools}


RECORDS = [record(number) for number in range(70)]  # more than one batch
EPISODES = pl.read_episodes(RECORDS)
TABLE = pa.Table.from_pylist(RECORDS)


def save(table, path, writer=pa.ipc.new_stream):
    path.parent.mkdir(parents=True, exist_ok=True)
    with writer(str(path), table.schema) as file:
        file.write_table(table)
    return path


@pytest.mark.parametrize("writer", [pq.ParquetWriter, pa.ipc.new_file, pa.ipc.new_stream])
def test_a_file_is_told_by_its_content_and_its_padding_is_taken_out(writer, tmp_path):
    padded = TABLE.to_pylist()[0]["messages"][1]["tool_calls"][0]["args"]
    assert padded == {"path": "beds.csv", "bed": None}
    assert pl.read_episodes(save(TABLE, tmp_path / "runs", writer)) == EPISODES


def test_a_table_in_memory():
    assert pl.read_episodes(TABLE) == EPISODES


@pytest.mark.parametrize(
    "stored",
    [
        lambda cells: pa.array([json.dumps(cell, indent=1) for cell in cells]),
        lambda cells: pa.array([list(map(json.dumps, cell)) for cell in cells]),
        lambda cells: pa.array([json.dumps(cell).encode() for cell in cells]),
        lambda cells: pa.array(list(map(json.dumps, cells)), pa.json_()),
    ],
)
def test_columns_of_json_text(stored, tmp_path):
    columns = {name: [row[name] for row in RECORDS] for name in RECORDS[0]}
    table = pa.table(columns | {name: stored(columns[name]) for name in ("messages", "tools")})
    assert pl.read_episodes(save(table, tmp_path / "runs.parquet", pq.ParquetWriter)) == EPISODES


def test_a_message_a_row_keeps_json_content_as_written(tmp_path):
    rows = [{"episode": "a", "role": role, "content": '{"beds":  4}'} for role in ("user", "assistant")]
    (episode,) = pl.read_episodes(save(pa.Table.from_pylist(rows), tmp_path / "turns.arrow"))
    assert [message.content for message in episode.messages] == ['{"beds":  4}'] * 2


@pytest.mark.filterwarnings("error")
def test_a_saved_dataset_is_read_without_its_caches(tmp_path):
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    for split, rows in {"train": TABLE[:50], "test": TABLE[50:]}.items():
        shard = save(rows, tmp_path / split / "data-00000-of-00001.arrow")
        save(rows, tmp_path / split / "cache-3f2a.arrow")
        (tmp_path / split / "state.json").write_text(json.dumps({"_data_files": [{"filename": shard.name}]}))
        (tmp_path / split / "dataset_info.json").write_text('{"features": {}}')
    assert pl.read_episodes(tmp_path) == EPISODES
    assert pl.read_episodes(tmp_path / "test") == EPISODES[50:]


def test_a_folder_and_a_glob_on_the_command_line(tmp_path):
    save(TABLE[:50], tmp_path / "data/part-0.parquet", pq.ParquetWriter)
    save(TABLE[50:], tmp_path / "data/part-1.parquet", pq.ParquetWriter)
    command = [
        sys.executable,
        "-m",
        "planlens",
        "convert",
        tmp_path / "data/*.parquet",
        "--out",
        tmp_path / "all.jsonl",
    ]
    subprocess.run(command, check=True)
    assert pl.read_episodes(tmp_path / "all.jsonl") == EPISODES
    assert pl.read_episodes(tmp_path / "data") == EPISODES


@pytest.mark.parametrize("writer", [pq.ParquetWriter, pa.ipc.new_file, pa.ipc.new_stream])
def test_a_file_that_is_cut_off_is_named(writer, tmp_path):
    path = save(TABLE, tmp_path / "runs", writer)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(pl.PlanlensError, match="runs is a damaged Parquet or Arrow file"):
        pl.read_episodes(path)
