"""PyTorch's side of the call-stack tests. It runs in a process of its own, under any PyTorch.

models.py export FOLDER   saves the archives
models.py run ARCHIVE...  prints, as a JSON list, the error that PyTorch raises for each
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.jit.mobile import _load_for_lite_interpreter


def project(x, weight):
    return torch.matmul(x, weight)  # the culprit


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 4))

    def forward(self, x):
        return self.scores(x).softmax(-1)

    def scores(self, x):
        return project(x, self.weight)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = Attention()

    def forward(self, x):
        return x + self.attn(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.block(x).relu()


def export(folder):
    scripted = torch.jit.script(Model().eval())
    with_map = {
        "scripted": scripted,
        "traced": torch.jit.trace(Model(), torch.ones(2, 4)),
        "frozen": torch.jit.freeze(scripted),
    }
    for name, model in with_map.items():
        model._save_for_lite_interpreter(f"{folder}/{name}.ptl", _save_mobile_debug_info=True)
    scripted._save_for_lite_interpreter(f"{folder}/unmapped-lite.ptl")
    scripted._save_for_lite_interpreter(f"{folder}/unmapped-flatbuffer.ptl", _use_flatbuffer=True)
    torch.jit.save(scripted, f"{folder}/unmapped-jit.pt")
    torch.save(Model().state_dict(), f"{folder}/unmapped-weights.pt")
    if hasattr(torch, "export"):
        program = torch.export.export(Model(), (torch.ones(2, 4),))
        torch.export.save(program, Path(folder, "unmapped-export.pt2"))


def error_of(archive):
    model = _load_for_lite_interpreter(archive)
    try:
        model(torch.ones(2, 3))
    except RuntimeError as error:
        return str(error)
    raise AssertionError("the shapes should not match")


if __name__ == "__main__":
    if sys.argv[1] == "export":
        export(sys.argv[2])
    else:
        print(json.dumps([error_of(archive) for archive in sys.argv[2:]]))
