"""tensorctl without a daemon: usage, decode, and the manuals."""

import json
import re
import shlex
import struct
from pathlib import Path

import pytest
from cli_helpers import assert_refused

ROOT = Path(__file__).resolve().parents[2]
VECTORS = sorted((ROOT / "../shared/vectors").glob("*.bin"))
GLOBAL_FLAGS = {"--socket", "--help"}


def flags_in(text):
    return set(re.findall(r"--[a-z][a-z-]*", text)) - GLOBAL_FLAGS


@pytest.fixture(scope="module")
def program(host):
    """The flags of each command."""
    commands = re.findall(r"^  ([a-z]+) ", host.tensorctl("--help").stdout, re.M)
    assert len(commands) > 10
    helps = {command: host.tensorctl(command, "--help").stdout for command in commands}
    return {
        command: flags_in(" ".join(re.findall(r"^  (?:-., )?(--\S+)", text, re.M)))
        for command, text in helps.items()
    }


def test_the_page_has_every_command_and_flag(program):
    sections = re.findall(
        r"^### ([a-z]+)\n(.*?)(?=^##|\Z)", (ROOT / "docs/cli.md").read_text(), re.M | re.S
    )
    assert {command: flags_in(text) for command, text in sections} == program


def test_the_man_page_has_every_command_and_flag(program):
    page = (ROOT / "man/tensorctl.1").read_text().replace("\\-", "-")
    sections = re.findall(r"^\.SS (\w+)(.*?)(?=^\.S[SH])", page, re.M | re.S)
    assert {command: flags_in(text) for command, text in sections} == program


def complete(host, *words):
    script = f"""source {shlex.quote(str(ROOT))}/completion/tensorctl.bash
        COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _tensorctl
        printf '%s\\n' "${{COMPREPLY[@]}}" """
    argv = ["bash", "-c", script, "-", host.program("tensorctl"), *words]
    return set(host.run(argv).stdout.split())


def test_completion_has_every_command_and_flag(host, program):
    assert complete(host, "--socket", "x", "") == set(program)
    assert {name: complete(host, name, "--") - GLOBAL_FLAGS for name in program} == program
    assert complete(host, "put", "x", "--dtype", "bf") == {"bfloat16"}
    assert complete(host, "fail", "--code", "=", "DATA") == {"DATA_LOSS"}
    assert complete(host, "get", "-o", f"{ROOT}/Makef") == {f"{ROOT}/Makefile"}


def test_completion_quotes_the_names_in_the_table(daemon):
    daemon.client().publish("x$(false)")
    assert complete(daemon.host, "--socket", daemon.socket, "drop", "x") == {r"x\$\(false\)"}


@pytest.mark.parametrize(
    "line, phrase",
    [
        ("", "no command"),
        ("stauts", "did you mean status?"),
        ("put x f --raeders 2", "did you mean --readers?"),
        ("ls --step 1", "unknown option --step"),
        ("put x", "missing argument"),
        ("put x f g", 'unexpected argument "g"'),
        ("put x f --step", "--step needs"),
        ("put x f --step 1.5", "whole number"),
        ("put x f --step 9223372036854775808", "--step must be from"),
        ("put x f --readers 0", "--readers must be from 1"),
        ("put x f --readers 2 --keep", "cannot be used with"),
        ("put x f --keep=1", "takes no value"),
        ("put x f --ttl soon", "--ttl"),
        ("put x f --shape 2", "needs --dtype"),
        ("put x f --dtype float33", "bfloat16"),
        ("put x f --dtype int8 --shape 2,-1", "not a shape"),
        ("put '' f", "name is empty"),
        (f"drop {'n' * 513}", "513 bytes"),
        ("get local x", "-o FILE"),
        ("get x -o f", "PEER NAME"),
        ("get '[::1' x -o f", "[::1"),
        ("get local x -o f --format csv", "unknown format"),
        ("get local x -o f --handle 1", "go together"),
        ("get local x -o f --priority high", "low or normal"),
        ("get local x -o f --no-wait --wait-for-peer", "cannot be used with"),
        ("get local x -o f --key ''", "--key is empty"),
        ("get local x -o f --slice 3", "START:STOP"),
        ("get local x -o f --key a --slice b=0:1", "no --key chooses"),
        ("get a,b x -o f --dim first", "whole number"),
        ("get a,,b x -o f", "peer is empty"),
        ("get a,b x -o f --relay c", "one source"),
        ("get a x -o f --relay b, ", "--relay: the peer is empty"),
        ("get a x -o f --relay b,c --position 3", "from 1 to 2"),
        ("get a x -o f --relay b --key k", "cannot be used with"),
        ("get a x -o f --patience 1", "needs --relay"),
        ("get a x -o f --stream --newest", "cannot be used with"),
        ("put x f --stream --keep", "cannot be used with"),
        ("put x f --window 1M", "needs --stream"),
        ("put x f --stream --window 0", "above 0"),
        ("fail x --code OK --message m", "DATA_LOSS"),
        ("fail x --code INTERNAL", "--message"),
        ("ls --all --namespace n", "cannot be used with"),
        ("clear", "PREFIX, or --user"),
        ("clear --user ''", "--user is empty"),
        ("clear --user ann --namespace n", "cannot be used with"),
        ("drain --cancel --timeout 1", "cannot be used with"),
        ("bench", "PEER or --serve"),
        ("bench local --size 10K --block 4K", "divides"),
        ("bench local --size 0", "--size"),
        ("bench --serve --size 8", "measuring end"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_usage_is_found_before_anything_is_done(host, line, phrase):
    result = host.tensorctl(*shlex.split(line), env={"TENSORD_SOCKET": "/nonexistent"}, check=False)
    assert_refused(result, 2, phrase)
    assert result.stdout == ""


def test_help_in_any_place(host):
    texts = {
        host.tensorctl(*line.split()).stdout for line in ("help get", "-h get", "get x --help")
    }
    assert len(texts) == 1 and texts.pop().startswith("Usage: tensorctl get")


def decode(host, message, *flags):
    return host.tensorctl("decode", "-", *flags, input=message, check=False)


def test_decode_a_request(host):
    shape = struct.pack("<6HxBBBq", 2, 3, 0, 0, 0, 0, 1, 2, 0, 6)
    message = struct.pack(
        "<IH512sqQQI?I24sQ", 2, 3, b"a\nb", -7, 9, 2**64 - 1, 5, False, 1, shape, 24
    )
    assert json.loads(decode(host, message, "--json").stdout) == {
        "type": "TENSOR_REQUEST",
        "request_index": 9,
        "name": "a\nb",
        "step_id": -7,
        "remote_addr": "18446744073709551615",
        "rkey": 5,
        "data_type": 1,
        "shape": [2, 3],
        "is_dead": False,
        "tensor_bytes": 24,
    }
    assert re.search(r"name +a\\nb\n.*1 \(float32\)", decode(host, message).stdout, re.S)
    assert_refused(decode(host, message[:-1]), 1, "cut short")


def test_decode_a_settle(host):
    notice = b"\x08\x2a\x10\x01\x18\x01\x2a\x04stop"
    result = decode(host, struct.pack("<II", 16, len(notice)) + notice, "--json")
    assert json.loads(result.stdout) == {
        "type": "SETTLE",
        "receive_id": 42,
        "error_code": 1,
        "error_message": "stop",
        "error_details": "",
        "wants_answer": True,
    }


if VECTORS:

    @pytest.mark.parametrize("path", VECTORS, ids=lambda path: path.stem)
    def test_decode_what_tensorflow_wrote(host, path):
        expected = json.loads(path.with_suffix(".json").read_text())
        expected.pop("written", None)
        result = host.tensorctl("decode", path, "--json", check=False)
        if "refused" in expected:
            assert_refused(result, 1, "INVALID_ARGUMENT")
        else:
            assert json.loads(result.stdout) == expected
