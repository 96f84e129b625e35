"""libtensord's parts depend one way, and its header suits other languages."""

import graphlib
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = ROOT / "client/lib"
LAYERS = ["base", "socket", "gpu", "memory", "op", "tensor", "flow", "lib"]  # the last is connect.c


def layer(path):
    return LAYERS.index(path.parent.name)


def symbols(build, source, option):
    compiled = (build / source.relative_to(ROOT)).with_suffix(".o")
    listing = subprocess.check_output(["nm", "--extern-only", option, compiled], text=True)
    return {line.split()[-1] for line in listing.splitlines()}


def test_no_file_calls_upward_or_in_a_circle(pytestconfig):
    build = ROOT / pytestconfig.getoption("--build")
    sources = sorted(LIBRARY.rglob("*.c"))
    homes = {name: each for each in sources for name in symbols(build, each, "--defined-only")}
    uses = {
        each: {homes[name] for name in symbols(build, each, "--undefined-only") if name in homes}
        for each in sources
    }
    assert uses[LIBRARY / "connect.c"]
    assert [(a, b) for a in sources for b in uses[a] if layer(b) > layer(a)] == []
    graphlib.TopologicalSorter(uses).prepare()


def test_no_file_includes_a_higher_layer():
    for path in LIBRARY.glob("*/*.[ch]"):
        included = re.findall(r'#include "client/lib/(\w+)/', path.read_text())
        assert all(LAYERS.index(folder) <= layer(path) for folder in included), path


@pytest.mark.parametrize("compiler", ["gcc -std=c99 -xc", "g++ -xc++", "clang++ -xc++"])
def test_the_header_is_clean(compiler):
    program = """
        #include <tensord.h>
        uint64_t regions(tensord_client *client) {
            tensord_memory_info_t memory;
            tensord_daemon_info_t daemon;
            tensord_memory_info(client, &memory);
            tensord_daemon_info(client, &daemon);
            return memory.regions + daemon.boot;
        }
    """
    warnings = "-Wall -Wextra -Wshadow -pedantic -Werror".split()
    command = [*compiler.split(), *warnings, "-fsyntax-only", f"-I{LIBRARY}", "-"]
    subprocess.run(command, input=program, text=True, check=True)
