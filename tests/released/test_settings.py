"""The release's ini and key files load."""

import re

from harness.scenes import transfer
from versions import run


def settings_in_force(version, path, home):
    text = run(version.build / "tensord", "--config", path, "--check", env={"HOME": str(home)})
    section, values = None, {}
    for line in text.splitlines():
        if heading := re.match(r"\[(.*)\]", line):
            section = heading[1]
        elif setting := re.match(r"(\S+) = ?([^;]*)", line):
            values[section, setting[1]] = setting[2].strip()
    return values


def test_an_old_file_that_sets_every_key_means_the_same(old, new, tmp_path):
    shipped = (old.source / "conf/tensord.ini").read_text()
    path = tmp_path / "tensord.ini"
    path.write_text(re.sub(r"^;(?=\S)", "", shipped, flags=re.M))
    released, now = (settings_in_force(version, path, tmp_path) for version in (old, new))
    assert released["daemon", "workers"] == "4"
    assert {key: now.get(key) for key in released} == released


def test_the_old_sample_files_load(old, new, tmp_path):
    assert settings_in_force(new, old.source / "conf/tensord.ini", tmp_path)


def test_key_files_serve_both_versions(local, old, new, tmp_path):
    keys = []
    for version in (old, new):
        run(version.build / "tensorctl", "keygen", tmp_path / f"key{len(keys)}")
        keys.append((tmp_path / f"key{len(keys)}").read_text())
    # Each dials with its first key, which is the other's second.
    first = old.daemon(local, key="# rotating\n" + keys[1] + keys[0])
    second = new.daemon(local, key="# rotating\n" + keys[0] + keys[1])
    transfer(first, second)
    transfer(new.daemon(local, key=keys[1]), first)
