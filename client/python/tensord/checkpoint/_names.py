"""What a checkpoint's publications are called, and finding them again.

All have the checkpoint's step. SAVE numbers the saves of a name in the order of their starts, so
two attempts at one step never mix.

  NAME/SAVE/RANK/shard   one rank's tensors, on its own host and on those of its replicas
  NAME/SAVE/record       the metadata, on every host; only with it does the checkpoint exist
"""

from __future__ import annotations

import re
from typing import NamedTuple

from .. import Client

RECORD = "record"


class Save(NamedTuple):
    number: int
    name: str
    step: int

    @property
    def prefix(self) -> str:
        return f"{self.name}/{self.number}/"


class Place(NamedTuple):
    """Where an item of the state lies."""

    rank: int
    key: str


def shard(rank: int) -> str:
    return f"{rank}/shard"


def held(
    td: Client, name: str, peer: str | None = None, timeout: float | None = None
) -> dict[Save, dict[str, float]]:
    """The saves of which a host has any part, with the seconds that each part has left."""
    pattern = re.compile(re.escape(name) + rf"/(\d+)/({RECORD}|\d+/shard)")
    saves: dict[Save, dict[str, float]] = {}
    for row in td.ls(f"{name}/", peer=peer, timeout=timeout):
        if row["state"] == "published" and (found := pattern.fullmatch(row["name"])):
            saves.setdefault(Save(int(found[1]), name, row["step"]), {})[found[2]] = row["ttl_s"]
    return saves
