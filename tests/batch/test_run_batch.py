import json
import subprocess
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion

from ascend_ray.batch import input_file
from ascend_ray.batch.input_file import read_lines
from ascend_ray.batch.output_file import OutputFile
from ascend_ray.batch.runner import count_unfinished
from ascend_ray.cli.main import main
from ascend_ray.config import options
from ascend_ray.config.frontend import LLMSettings
from ascend_ray.errors import UserError
from tests.support.server import COMMAND

CHAT = {"custom_id": "é", "method": "POST", "url": "/v1/chat/completions"}
CHAT["body"] = {"messages": [{"role": "user", "content": "a private\u2028question"}], "max_tokens": 3}
# As the first release wrote it, for the line `{}` and the model "m".
VERSION_1 = (
    '{"id":"batch_req_ed4228858e8e1ffa","custom_id":null,"response":null,'
    '"error":{"code":"invalid_line","message":"line 1: custom_id must be a string","line":1},'
    '"line":1,"format_version":1}\n'
)


def test_bad_lines_get_error_rows_and_the_rest_run_with_their_ids_in_the_log(tiny, tmp_path):
    bad = {
        "not valid JSON": b'{"custom_id": ',
        "not valid UTF-8": b'{"custom_id": "\xff"}',
        "a JSON object": b"[]",
        "custom_id must be": b"{}",
        "url must be": CHAT | {"url": "/status"},
        "cannot be streamed": CHAT | {"body": CHAT["body"] | {"stream": True}},
        "does not exist": CHAT | {"body": CHAT["body"] | {"model": "other"}},
        "temperature": CHAT | {"body": CHAT["body"] | {"temperature": -1}},
        "nested": CHAT | {"body": json.loads('{"a":' * 99 + "1" + "}" * 99)},
    }
    lines = [
        each if isinstance(each, bytes) else json.dumps(each, ensure_ascii=False).encode()
        for each in (CHAT, b" ", *bad.values(), CHAT)
    ]
    (source := tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    command = [*COMMAND, "run-batch", "-i", source, "-o", tmp_path / "out.jsonl", "--model", tiny("chat")]
    done = subprocess.run([*command, "--log-format", "json", "--enable-log-requests"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    written = (tmp_path / "out.jsonl").read_bytes()
    rows = sorted(map(json.loads, written.splitlines()), key=lambda row: row["line"])
    assert [row["line"] for row in rows] == [1, *range(3, len(lines) + 1)]
    for row, cause in zip(rows[1:-1], bad, strict=True):
        assert row["error"]["message"].startswith(f"line {row['line']}: ") and cause in row["error"]["message"]
    log = list(map(json.loads, done.stderr.splitlines()))
    for row in (rows[0], rows[-1]):
        assert (row["custom_id"], row["error"], row["response"]["status_code"]) == ("é", None, 200)
        assert ChatCompletion.model_validate(row["response"]["body"]).usage.completion_tokens == 3
        own = [line["message"].split()[0] for line in log if line.get("request_id") == row["response"]["request_id"]]
        assert own == ["Received", "The", "Finished"]
    assert "private" not in done.stderr

    assert main(list(map(str, command[len(COMMAND) :]))) == 0
    assert (tmp_path / "out.jsonl").read_bytes() == written


@given(st.integers(0, 400))
def test_a_file_cut_anywhere_keeps_its_whole_rows(tmp_path_factory, size):
    output = OutputFile(path := tmp_path_factory.mktemp("batch") / "out.jsonl")
    for line in (3, 1, 9, 4):
        output.append(line, line, {"custom_id": "猫"})
    output.close()
    whole = path.read_bytes()
    path.write_bytes(whole[:size])
    output = OutputFile(path)
    for line in (3, 1, 9, 4):
        if not output.digest_of(line):
            output.append(line, line, {"custom_id": "猫"})
    output.close()
    assert path.read_bytes() == whole


def test_results_are_resumed_only_for_the_same_requests_and_by_one_run(tmp_path):
    (source := tmp_path / "in.jsonl").write_text("{}\n{}\n")
    (target := tmp_path / "out.jsonl").write_text(VERSION_1)
    output = OutputFile(target)
    assert count_unfinished(source, output, "m") == 1
    with pytest.raises(UserError, match="another model"):
        count_unfinished(source, output, "other")
    source.write_text("\n{}\n")
    with pytest.raises(UserError, match="other requests"):
        count_unfinished(source, output, "m")
    with pytest.raises(UserError, match="another run"):
        OutputFile(target)


@pytest.mark.parametrize("text", ["my notes", '{"id": 1}\n', VERSION_1.replace('version":1', 'version":2')])
def test_someone_elses_file_is_left_alone(tmp_path, text):
    (target := tmp_path / "out.jsonl").write_text(text)
    with pytest.raises(UserError, match=r"name a new file|later release"):
        OutputFile(target)
    assert target.read_text() == text


def test_a_deeply_nested_row_is_refused(tmp_path):
    (target := tmp_path / "out.jsonl").write_text(VERSION_1.replace("null", "[" * 100_000, 1))
    with pytest.raises(UserError, match="line 1, is not one of our results"):
        OutputFile(target)


def test_a_damaged_line_number_takes_no_memory_and_is_refused(tmp_path):
    (source := tmp_path / "in.jsonl").write_text("{}\n")
    (target := tmp_path / "out.jsonl").write_text(VERSION_1.replace('"line":1,', '"line":9999991,'))
    tracemalloc.start()
    try:
        output = OutputFile(target)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    with pytest.raises(UserError, match="other requests"):
        count_unfinished(source, output, "m")


def test_distant_lines_keep_their_own_digests(tmp_path):
    digests = {line: line + 7 for line in (1, 511, 512, 513, 70_000)}
    output = OutputFile(path := tmp_path / "out.jsonl")
    for line, digest in digests.items():
        output.append(line, digest, {})
    output.close()
    output = OutputFile(path)
    assert {line: output.digest_of(line) for line in filter(output.digest_of, range(80_000))} == digests
    assert output.rows == len(digests)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_overlong_line_costs_only_itself(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(input_file, "MAX_LINE_CHARACTERS", 8)
    (source := tmp_path / "in.jsonl").write_text(f"12345678\n{'x' * 30}\n猫", encoding)
    assert list(read_lines(source)) == [(1, "12345678"), (2, None), (3, "猫")]


def test_a_job_joins_its_own_cluster(monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert options.resolve(LLMSettings, {"model": "m"}).parallel.ray_address == "auto"
