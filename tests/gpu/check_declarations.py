"""Compares our declarations with NVIDIA's cuda.h, and assembles the kernel with NVIDIA's ptxas.
`make test-cuda-declarations` fetches both, and runs this file with pytest."""

import os
import pathlib
import re
import subprocess

import ptx
import pytest

TOOLKIT = pathlib.Path(os.environ["CUDA_DIR"])
INCLUDE = f"-I{TOOLKIT}/targets/x86_64-linux/include"
OURS = '#include "tests/gpu/cuda_test_calls.h"\n'
THEIRS = "#include <cuda.h>\n"

# Still exported, but declared only for the driver's own build. Its successor needs CUDA 12.5.
SUPERSEDED = {"cuCtxCreate_v2"}

STRUCTS = {
    "cuda_location": ("CUmemLocation", {"type": "type", "id": "id"}),
    "cuda_access": ("CUmemAccessDesc", {"location": "location", "flags": "flags"}),
    "cuda_memory_properties": (
        "CUmemAllocationProp",
        {
            "type": "type",
            "handle_types": "requestedHandleTypes",
            "location": "location",
            "rdma_capable": "allocFlags.gpuDirectRDMACapable",
        },
    ),
    "cuda_copy_attributes": (
        "CUmemcpyAttributes",
        {"source_order": "srcAccessOrder", "to_hint": "dstLocHint", "flags": "flags"},
    ),
}


def prototypes(text, result):
    """Each call's parameter types, with enums as int and handles as void *."""
    meanings = {"CUhostFn": "cuda_host_function *"}
    meanings |= {theirs: f"struct {ours}" for ours, (theirs, _) in STRUCTS.items()}
    meanings |= dict.fromkeys(re.findall(r"typedef enum[^;]*\} *(\w+);", text), "int")
    meanings |= dict.fromkeys(re.findall(r"typedef struct \w+ *\* *(\w+);", text), "void *")
    for meaning, name in re.findall(r"typedef ([\w ]+) (\w+);", text):
        meanings.setdefault(name, meaning)

    def resolve(words):
        return re.sub(
            r"\w+", lambda w: resolve(meanings[w[0]]) if w[0] in meanings else w[0], words
        )

    def plain_type(parameter):
        words = resolve(re.sub(r"(?<=[ *])\w+$", "", parameter.strip()))
        return words.replace("unsigned int", "unsigned").replace(" ", "")

    return {
        name: [plain_type(parameter) for parameter in parameters.split(",")]
        for name, parameters in re.findall(rf"{result}\s+(cu\w+) *\((.*?)\);", text, re.S)
    }


def test_prototypes():
    declare = "#define X(name, ...) int name(__VA_ARGS__);\nCUDA_EVERY_CALL(X)"
    ours = prototypes(ptx.preprocess(OURS + declare), "int")
    theirs = prototypes(ptx.preprocess(THEIRS, INCLUDE), "CUresult")
    older = prototypes(ptx.preprocess(THEIRS, INCLUDE, "-D__CUDA_API_VERSION_INTERNAL"), "CUresult")
    theirs |= {name: older[name] for name in SUPERSEDED}
    assert {"cuLaunchKernel", "cuFlushGPUDirectRDMAWrites", "cuInit"} <= set(ours)
    assert ours == {name: theirs.get(name) for name in ours}


def test_constants_and_layouts():
    pairs = [
        (name, name.replace("NV_ERROR_", "CUDA_ERROR_").replace("NV_", "CU_", 1))
        for name in re.findall(r"\bNV_\w+", ptx.preprocess(OURS))
    ]
    assert ("NV_MEMORYTYPE_DEVICE", "CU_MEMORYTYPE_DEVICE") in pairs
    pairs += [
        ("CUDA_OK", "CUDA_SUCCESS"),
        ("CUDA_NOT_READY", "CUDA_ERROR_NOT_READY"),
        ("CUDA_LAST_DEFAULT_STREAM", "CU_STREAM_PER_THREAD"),
    ]
    for ours, (theirs, fields) in STRUCTS.items():
        pairs.append((f"sizeof(struct {ours})", f"sizeof({theirs})"))
        pairs += [
            (f"offsetof(struct {ours}, {a})", f"offsetof({theirs}, {b})") for a, b in fields.items()
        ]
    checks = "".join(f'_Static_assert((long){a} == (long){b}, "{a}");\n' for a, b in pairs)
    command = ["cc", "-fsyntax-only", f"-I{ptx.ROOT}", INCLUDE, "-xc", "-"]
    result = subprocess.run(command, input=THEIRS + OURS + checks, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("gpu", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"])
def test_the_kernel_assembles(tmp_path, gpu):
    source, binary = tmp_path / "kernel.ptx", tmp_path / "kernel.cubin"
    source.write_text(ptx.kernel_macro("CUDA_KERNEL_TEXT"))
    command = [TOOLKIT / "bin/ptxas", "--warning-as-error", f"-arch={gpu}", "-o", binary, source]
    subprocess.run(command, check=True)
    assert ptx.kernel_macro("CUDA_KERNEL_NAME").encode() in binary.read_bytes()
