"""Faults that the GPU suite must catch. Each is one edit to a copy of one file of the library.

mk/gpu.mk says in the environment how to compile and link.
"""

import os
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[2]


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str


NO_WAIT_FOR_A_SNAPSHOT = Fault(
    "no_wait_for_a_snapshot",
    "op/staging.c",
    "fence_check(fence, true,",
    "fence_check(fence, false,",
)
NO_WAIT_FOR_A_RECEIVE = Fault(
    "no_wait_for_a_receive", "flow/gpu_read.c", "->read) && flow_await_fence(op))", "->read))"
)
NO_DRAIN = Fault(
    "no_drain", "gpu/cuda.c", "if (CALL(cuStreamSynchronize, stream))", "if (stream || error)"
)
NO_DRAIN_AFTER_A_FAILURE = Fault("no_drain_after_a_failure", "gpu/cuda.c", "< 8 &&", "< 0 &&")
WRONG_CONTEXT = Fault(
    "wrong_context", "gpu/cuda.c", "&device->context, device->handle)", "&device->context, 0)"
)
EARLY_UNPIN = Fault(
    "early_unpin",
    "memory/copier.c",
    "    run_table(copier);\n    gpu_return",
    "    copier->gpu->driver->unpin(copier->region->pages.base);\n"
    "    run_table(copier);\n    gpu_return",
)
EARLY_CONFIRMATION = Fault(
    "early_confirmation", "flow/gpu_read.c", "|\n                 TENSORD_CONFIRM_LATER,", ","
)
EARLY_RELEASE = Fault(
    "early_release", "tensor/gpu_loan.c", "is_being_read = true", "is_being_read = false"
)
STALE_EXPORT = Fault("stale_export", "op/exports.c", "now.id == extent->id", "now.id")


def build(fault, program):
    """Links `program`, a path in the build, with the faulty file in place of the library's own."""
    folder = CHECKOUT / os.environ["TENSORD_BUILD"]
    text = (CHECKOUT / "client/lib" / fault.file).read_text()
    assert text.count(fault.right) == 1, f"{fault.file} has changed under the fault {fault.name}"
    output = folder / "tests/gpu/planted" / fault.name
    output.parent.mkdir(exist_ok=True)
    source = output.with_suffix(".c")
    source.write_text(text.replace(fault.right, fault.wrong))
    steered = program.endswith("client")
    libraries = os.environ["GPU_CLIENT_LIBS" if steered else "GPU_SUITE_LIBS"]
    command = [*shlex.split(os.environ["GPU_COMPILE"]), "-w", "-o", output, source]
    subprocess.run(
        [*command, folder / f"{program}.o", *libraries.split()], cwd=CHECKOUT, check=True
    )
    return output
