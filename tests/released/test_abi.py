"""Every symbol, declaration, constant and struct layout of the release is still there."""

import json
import re
from types import SimpleNamespace

import pytest
from versions import run

# Returned only by pointer. Options may grow too, since they begin with their size.
MAY_GROW = {"tensord_tensor", "tensord_result"}


def exported(version):
    lines = run("nm", "--dynamic", "--defined-only", version.build / "libtensord.so").splitlines()
    return {line.split()[-1] for line in lines}


def test_every_symbol_keeps_its_version(old, new):
    released, now = exported(old), exported(new)
    assert "tensord_connect@@TENSORD_0.1" in released
    assert {symbol for symbol in now if symbol.endswith("TENSORD_0.1")} == released
    assert "[libtensord.so.0]" in run("readelf", "--dynamic", new.build / "libtensord.so")


def declarations(header):
    tree = json.loads(run("clang", "-Xclang", "-ast-dump=json", "-fsyntax-only", "-xc", header))
    found = SimpleNamespace(types={}, fields={}, constants=[])
    for node in tree["inner"]:
        name, members = node.get("name", ""), node.get("inner", [])
        if node["kind"] == "EnumDecl":
            found.constants += [m["name"] for m in members if m["kind"] == "EnumConstantDecl"]
        elif not name.startswith("tensord_"):
            continue
        elif node["kind"] != "RecordDecl":
            found.types[name] = node["type"]["qualType"]
        elif fields := [m for m in members if m["kind"] == "FieldDecl"]:
            found.fields[name] = [field["name"] for field in fields]
            found.types.update({f"{name}.{f['name']}": f["type"]["qualType"] for f in fields})
    macros = run("cc", "-dM", "-E", header)
    found.macros = set(re.findall(r"^#define (tensord_\w+)", macros, re.M | re.I))
    found.constants += re.findall(r"^#define (TENSORD_\w+) (?:\d|INT64_)", macros, re.M)
    return found


def interface_of(version, folder):
    """The header's declarations, with the numbers that the compiler gives them."""
    found = declarations(version.header)
    expressions = {name: name for name in found.constants}
    for struct, fields in found.fields.items():
        expressions[struct] = f"sizeof(struct {struct})"
        expressions.update({f"{struct}.{f}": f"offsetof(struct {struct}, {f})" for f in fields})
    prints = [f'printf("%lld\\n", (long long)({text}));' for text in expressions.values()]
    source = folder / "numbers.c"
    source.write_text(
        "\n".join(["#include <stdio.h>", "#include <tensord.h>", "int main(void) {", *prints, "}"])
    )
    run("cc", f"-I{version.header.parent}", "-o", folder / "numbers", source)
    found.numbers = dict(zip(expressions, map(int, run(folder / "numbers").split()), strict=True))
    return found


@pytest.fixture(scope="module")
def interfaces(old, new, tmp_path_factory):
    return [interface_of(version, tmp_path_factory.mktemp("abi")) for version in (old, new)]


def test_every_function_field_and_macro_keeps_its_declaration(interfaces):
    released, now = interfaces
    assert {"tensord_connect", "tensord_item.dims"} <= set(released.types)
    assert {name: now.types.get(name) for name in released.types} == released.types
    assert released.macros <= now.macros


def test_every_constant_and_offset_keeps_its_value(interfaces):
    released, now = interfaces
    fixed = {name: n for name, n in released.numbers.items() if name not in released.fields}
    assert fixed["TENSORD_KEEP"] == 64 and fixed["TENSORD_NAME_MAX"] == 512
    assert {name: now.numbers.get(name) for name in fixed} == fixed


def test_a_struct_grows_only_where_it_may_and_past_its_old_padding(interfaces):
    released, now = interfaces
    for struct, fields in released.fields.items():
        added = [field for field in now.fields[struct] if field not in fields]
        if struct in MAY_GROW or struct.endswith("_options"):
            for field in added:
                assert now.numbers[f"{struct}.{field}"] >= released.numbers[struct], (struct, field)
        else:
            assert (added, now.numbers[struct]) == ([], released.numbers[struct]), struct
