"""Turns a wheel into a manylinux one that carries its libraries and their licences.

It runs on the Python of the conda environment that the libraries come from.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PREFIX = Path(sys.prefix)


def run_module(*arguments: object) -> None:
    paths = {"PATH": f"{PREFIX}/bin:{os.environ['PATH']}", "LD_LIBRARY_PATH": f"{PREFIX}/lib"}
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stdout + done.stderr)


def copy_licences(library: Path, licences: Path) -> None:
    original = "lib/" + re.sub(r"-[0-9a-f]{8}(?=\.)", "", library.name)
    for record in (PREFIX / "conda-meta").glob("*.json"):
        package = json.loads(record.read_text())
        if original not in package["files"]:
            continue
        texts = Path(package["extracted_package_dir"], "info", "licenses")
        if not texts.is_dir():
            sys.exit(f"{texts} is missing: remove {PREFIX}, so that it is downloaded again")
        name = f"{package['name']}-{package['version']}"
        shutil.copytree(texts, licences / name, dirs_exist_ok=True)
        return
    sys.exit(f"{library.name} is from no package in {PREFIX}, so its licence is unknown")


def forget_prefix(library: Path) -> None:
    """OpenSSL would load settings and modules from that folder, whoever owns it on another host."""
    prefix = bytes(PREFIX)
    library.write_bytes(library.read_bytes().replace(prefix, b"/dev/null".ljust(len(prefix), b"/")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("destination", type=Path)
    parser.add_argument("--platform", required=True)
    parser.add_argument("--licence", action="append", default=[], metavar="NAME=FILE")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as work:
        repair = ["repair", "--plat", options.platform, "--only-plat", "--wheel-dir", work]
        run_module("auditwheel", *repair, options.wheel)
        run_module("wheel", "unpack", "--dest", work, *Path(work).glob("*.whl"))
        [metadata] = Path(work).glob("*/*.dist-info")
        licences = metadata / "licenses"
        for library in (metadata.parent / "tensord.libs").iterdir():
            copy_licences(library, licences)
            forget_prefix(library)
        for name, file in (item.split("=", 1) for item in options.licence):
            (licences / name).mkdir()
            shutil.copy(file, licences / name)
        options.destination.mkdir(parents=True, exist_ok=True)
        run_module("wheel", "pack", "--dest-dir", options.destination, metadata.parent)


if __name__ == "__main__":
    main()
