"""The documents say what the daemon does."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def text_of(path):
    return (ROOT / path).read_text()


def tensord(host, *arguments):
    return host.run([host.program("tensord"), *arguments]).stdout


def test_the_shipped_file_is_what_keys_prints(host):
    assert text_of("conf/tensord.ini") == tensord(host, "--keys")


def test_the_shipped_file_has_the_defaults_and_its_examples_load(host):
    enabled = re.sub(r"^;(?=\S)", "", text_of("conf/tensord.ini"), flags=re.M)
    path = host.write(f"{host.scratch()}/all.ini", enabled)
    defaults = tensord(host, "--check")
    assert tensord(host, "--check", "--config", ROOT / "conf/tensord.ini") == defaults
    assert tensord(host, "--check", "--config", path).startswith(defaults + "node2 = ")


def test_the_documented_keys_are_the_daemons(host):
    rows = []
    for section, body in re.findall(r"^\[(\w+)\]\n((?:.+\n)+)", tensord(host, "--keys"), re.M):
        for meaning, restart, key, default in re.findall(
            r"; (.*?)( \(restart\))?\n;(\w+) = ?(.*)", body
        ):
            if section != "peers":
                default = default and f"`{default}`"
                reloads = "no" if restart else "yes"
                rows.append(f"| `{section}.{key}` | {default} | {reloads} | {meaning} |")
    assert len(rows) > 50
    assert re.findall(r"^\| `[a-z]+\..*", text_of("docs/configuration.md"), re.M) == rows


def test_the_documented_variables_are_the_daemons():
    names = re.compile(r"RDMA_[A-Z_]*[A-Z]\b").findall
    assert names(text_of("docs/configuration.md")) == names(text_of("daemon/config/keys.c"))


def test_examples_in_the_documents_load(host):
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    examples = [
        example
        for page in pages
        if page.exists()
        for example in re.findall(r"^```ini\n(.*?)^```", page.read_text(), re.M | re.S)
    ]
    assert examples
    for example in examples:
        tensord(host, "--check", "--config", host.write(f"{host.scratch()}/a.ini", example))


def test_the_man_page_has_every_option(host):
    options = re.compile(r"--[a-z]+").findall
    page = text_of("man/tensord.8").replace("\\-", "-")
    assert set(options(page)) == set(options(tensord(host, "--help")))
