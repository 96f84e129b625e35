"""Archives for the call-stack tests. TORCH_PYTHON names the interpreter whose PyTorch is used."""

import functools
import io
import json
import os
import pickle
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

MODELS = Path(__file__).with_name("models.py")
CULPRIT_LINE = 1 + MODELS.read_text().partition("# the culprit")[0].count("\n")
MAP = "callstack_debug_map.pkl"


def pytorch(*arguments):
    python = os.environ.get("TORCH_PYTHON") or sys.executable
    return subprocess.run([python, MODELS, *arguments], stdout=subprocess.PIPE, check=True).stdout


@functools.cache
def exported():
    """Real archives, by the name of their file without its suffix."""
    with tempfile.TemporaryDirectory() as folder:
        pytorch("export", folder)
        return {path.stem: path.read_bytes() for path in Path(folder).iterdir()}


def zipped(records, compression=zipfile.ZIP_STORED):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", compression) as archive:
        for name, content in records.items():
            archive.writestr(f"model/{name}", content)
    return output.getvalue()


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def written(build, stacks):
    """The two records that our writer makes of `stacks`, which write_table.c describes."""
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, MAP), Path(folder, "ranges.debug_pkl")
        subprocess.run(
            [build / "write_table", *paths], input=json.dumps(stacks).encode(), check=True
        )
        return {path.name: path.read_bytes() for path in paths}


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        assert (module, name) == ("torch.jit._pickle", "build_intlist")
        return list


def unpickled(content):
    return Unpickler(io.BytesIO(content)).load()


def handle_of(archive, operation):
    """The last handle of that operation, as Python's pickle finds it."""
    return max(entry[0] for entry in unpickled(unzipped(archive)[MAP]) if entry[2] == operation)
