"""Storage for torch.distributed.checkpoint, in the memory of the job's hosts.

dcp.save(state, storage_writer=tensord.checkpoint.Writer(td, "ck", step))
dcp.load(state, storage_reader=tensord.checkpoint.Reader(td, hosts, "ck", step))
"""

from ._reader import Reader
from ._writer import Writer

__all__ = ["Reader", "Writer"]
