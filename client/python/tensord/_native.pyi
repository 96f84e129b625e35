"""libtensord's handles. Durations are seconds; tensord.h says what each call does."""

from collections.abc import Callable
from typing import Any, TypeAlias, final

Shape: TypeAlias = tuple[int, ...]
# Start and stop along each dimension.
Box: TypeAlias = tuple[tuple[int, int], ...]
# Debug table and handle.
Site: TypeAlias = tuple[int, int]
# Address, length, count, stride, and the pieces' indexes as uint32 or None.
Range: TypeAlias = tuple[int, int, int, int, bytes | None]
# Where a tensor's bytes are, its dtype and shape, and what keeps them alive. If that is a Block
# itself, the block was made for this call and may be handed over.
View: TypeAlias = tuple[int | list[Range], int, Shape, object]
# dtype, shape, size in bytes, and offset in its group.
Entry: TypeAlias = tuple[int, Shape, int, int]
# A key; along each dimension a start and a stop, or a list of positions; and where that goes: with
# None, into a new block.
Part: TypeAlias = tuple[str, tuple[tuple[int, int] | list[int], ...] | None, View | None]
# A key and its tensor, and if that is a shard the whole's shape and the offset in it.
Item: TypeAlias = tuple[str, View, tuple[Shape, Shape] | None]
# Items, metadata, the tree, and if it is a rank's: the rank, the number of ranks and the run.
Group: TypeAlias = tuple[list[Item], str | None, bytes | None, tuple[int, int, str] | None]
# A peer and a name, or a reference.
Source: TypeAlias = tuple[str | None, str | None, str | None]
# A file's path, if it is raw its dtype and perhaps its shape, and its format.
Input: TypeAlias = tuple[bytes, int, Shape | None, int]
# File, function, source, line, start, end, module class and module instance.
Frame: TypeAlias = tuple[str, str, str, int, int, int, str | None, str | None]

VERSION: str
READ: int
QUICK_READ: int
TIMED: int
PEEK: int
DECLINE: int
RENEW: int
MAP: int
OPEN: int
STAT: int
FLOAT4_PAIRS: int

@final
class Block:
    """Shared memory, with the buffer protocol."""

@final
class Fence:
    """A point in the work of GPU streams. A call that is given one takes addresses in GPUs."""

@final
class Output:
    """A file that appears whole or not at all. It takes one result."""

@final
class Subscription:
    """A reader's place in a name's steps."""

@final
class Op:
    """Waits run signal handlers, and say whether what they waited for has happened."""

    # These two can only be set to True. They are no methods because Python may run a signal
    # handler after any call, but not after an assignment.
    confirmed: bool  # uses up a read's share, now or when the read succeeds
    has_events: bool  # passes `tag` to the connection's `on_event`, for earlier events too
    tag: int

    def hold(self) -> bool:
        """Takes `confirmed` back, and says whether there is a share that can be given back."""
    def give_back(self) -> None:
        """Leaves the share of a receive that has succeeded for another reader."""
    def wait(self, *, timeout: float | None = None) -> bool: ...
    def wait_released(self, *, timeout: float | None = None) -> bool: ...
    def done(self) -> bool: ...
    def release(self) -> int: ...
    def cancel(self) -> None: ...
    def finish(
        self, *, site: Site = ..., code: int = 0, message: str = "", origin: str = ""
    ) -> Op: ...
    def store(self, *, output: Output, name: str) -> None: ...

    # Streams.
    def wait_ready(self, *, size: int = 0) -> bool: ...
    def write(self, *, key: str, view: View, stream: int = -1) -> None:
        """With a CUDA `stream`, the view may be in a GPU."""
    def read(self) -> Op | None: ...

    # Each of these raises the operation's failure.
    def check(self) -> None: ...
    def entry(self) -> Entry | None: ...
    def details(self) -> tuple[int, bytes]: ...
    def count(self) -> int: ...
    def json(self) -> bytes: ...
    def reference(self) -> str | None: ...
    def warning(self) -> str: ...
    def timing(self) -> tuple[int, int, int, int, int]: ...
    def traffic(self) -> tuple[int, int]:
        """The bytes that moved, and those that a delta saved."""
    def is_group(self) -> bool: ...
    def contents(self) -> dict[str, Entry]: ...
    def trees(self) -> list[bytes]:
        """The different ones that a group's sources or ranks have, in their order."""
    def origin(self) -> tuple[str | None, str | None, int, int]:
        """The source, the run, its ranks, and how many of them were found."""
    def group_metadata(self) -> bytes: ...
    def memory(self) -> tuple[Any, int]:
        """A buffer, and where in it the whole publication begins."""
    def parts(self) -> dict[str, Entry]:
        """The offsets of new tensors are in `block`."""
    def block(self) -> Any: ...

@final
class Connection:
    """Operations are only started. A read counts only once it is `confirmed`."""

    def publish(
        self,
        *,
        site: Site = ...,
        namespace: str | None = None,
        name: str | None = None,
        step: int = 0,
        content: View | None,
        group: Group | None = None,
        file: Input | None = None,
        readers: int = 1,
        keep: bool = False,
        keep_last: int = 0,
        ttl: float | None = None,
        lend: bool = False,
        metadata: bytes | None = None,
        checksum: bool = False,
        more: bool = False,
        delta: bool = False,
        fence: Fence | None = None,
    ) -> Op: ...
    def fence(self, streams: list[tuple[int, int]], /) -> Fence:
        """Each stream comes after an address in its GPU."""
    def copy(
        self,
        *,
        to: list[Range],
        source: list[Range],
        fence: Fence | None,
        timeout: float | None = None,
        blocks: bool = False,  # until it has ended, signals or not
    ) -> Op: ...
    def push(self, *, max_unread: int, timeout: float | None, **as_for_publish: Any) -> Op: ...
    def pull(self, *, hosts: list[str], is_left_open: bool, **as_for_receive: Any) -> Op:
        """With `is_left_open`, setting `confirmed` does nothing: only `finish` confirms."""
    def trace(self, *, path: bytes, peers: list[str]) -> object: ...
    def subscribe(self, *, namespace: str | None, name: str, hosts: list[str]) -> Subscription: ...
    def receive(
        self,
        *,
        site: Site = ...,
        namespace: str | None = None,
        name: str | None = None,
        step: int = 0,
        source: str | None = None,  # a peer, or without `name` a reference
        out: View | None = None,
        mode: int = ...,
        newest: bool = False,
        no_wait: bool = False,
        fail_fast: bool = False,
        timeout: float | None = None,
        checksum: bool = False,
        priority: str = "normal",
        wait_for_peer: bool = False,
        timed: bool = False,
        more: bool = False,
        ttl: float | None = None,
        fence: Fence | None = None,
    ) -> Op: ...
    def gather(
        self,
        *,
        site: Site = ...,
        namespace: str | None = None,
        name: str | None = None,
        step: int = 0,
        mode: int = ...,
        newest: bool = False,
        no_wait: bool = False,
        fail_fast: bool = False,
        timeout: float | None = None,
        checksum: bool = False,
        priority: str = "normal",
        wait_for_peer: bool = False,
        timed: bool = False,
        sources: list[Source] | None = None,
        joins: list[tuple[str | None, int]] | None = None,
        hosts: list[str] | None = None,
        subscription: Subscription | None = None,
        keys: list[str] | None = None,
        opened: Op | None = None,
        parts: list[Part] | None = None,
        fence: Fence | None = None,
    ) -> Op: ...
    def receive_broadcast(
        self,
        *,
        site: Site = ...,
        namespace: str | None = None,
        name: str | None = None,
        step: int = 0,
        source: str | None = None,  # a peer, or without `name` a reference
        timeout: float | None = None,
        checksum: bool = False,
        priority: str = "normal",
        wait_for_peer: bool = False,
        timed: bool = False,
        hosts: list[str],
        position: int = 0,
        patience: float | None = None,
        parts: list[Part] | None = None,
        fence: Fence | None = None,
    ) -> Op: ...
    def publish_stream(
        self,
        *,
        site: Site = ...,
        namespace: str | None = None,
        name: str | None = None,
        step: int = 0,
        window: int,
        readers: int,
        timeout: float | None = None,
        checksum: bool,
    ) -> Op: ...
    def receive_stream(
        self,
        *,
        for_gpu: bool = False,  # its pieces will be copied to one
        site: Site = ...,
        namespace: str | None = None,
        name: str | None = None,
        step: int = 0,
        peer: str | None = None,
        timeout: float | None = None,
        checksum: bool = False,
        priority: str = "normal",
        wait_for_peer: bool = False,
        timed: bool = False,
    ) -> Op: ...
    def publish_file_stream(
        self, *, path: bytes, format: int, **as_for_publish_stream: Any
    ) -> None: ...
    def receive_file_stream(self, *, output: Output, **as_for_receive_stream: Any) -> None: ...
    def fail(
        self,
        *,
        site: Site = ...,
        namespace: str | None = None,
        name: str | None = None,
        step: int = 0,
        code: int,
        message: str,
        is_prefix: bool = False,
        ttl: float | None = None,
    ) -> Op: ...
    def remove(
        self,
        *,
        site: Site = ...,
        namespace: str | None = None,
        name: str | None = None,
        step: int = 0,
        is_prefix: bool = False,
        all_steps: bool = False,
    ) -> Op: ...
    def promise(
        self,
        *,
        site: Site = ...,
        namespace: str | None = None,
        name: str | None = None,
        step: int = 0,
    ) -> Op: ...
    def query(
        self,
        *,
        site: Site = ...,
        namespace: str | None = None,
        name: str | None = None,
        step: int = 0,
        topic: str,
        argument: str | None = None,
        peer: str | None = None,
        timeout: float | None = None,
    ) -> Op: ...
    def alloc(self, size: int, /) -> Block: ...
    def alloc_stage(self, size: int, /) -> Block: ...
    def is_shared(self, address: int, size: int, /) -> bool: ...
    def is_writable(self, address: int, /) -> bool:
        """The module's function, but with no system call for this client's shared memory."""
    def intern_stack(self, frames: list[Frame], /) -> Site: ...
    def add_archive(self, archive: bytes, /) -> int: ...
    def daemon(self) -> tuple[str, str, str, str]: ...
    def memory(self) -> tuple[int, int, int, int]: ...
    def flush(self) -> None: ...
    def trim(self) -> None: ...
    def close(self) -> None: ...

def finish_trace(recording: object, /) -> None: ...
def connect(
    *,
    socket: str | None,
    process: str | None,
    namespace: str | None,
    timeout: float | None,
    idle_bytes: int,
    on_event: Callable[[int], None],
) -> Connection:
    """`on_event` runs on the library's progress thread."""

def open_output(*, path: bytes, format: int) -> Output: ...
def check_apart(ranges: list[Range], /) -> None: ...
def is_writable(address: int, /) -> bool: ...
def copy(to: int, source: int, size: int, /) -> None: ...
def stack_key(module_call: object, /) -> bytes: ...
def address(buffer: object, /) -> int: ...
def dlpack(capsule: object, /) -> tuple[int, int, Shape, Shape | None, int]:
    """Address, dtype, shape, strides in elements, and DLPack's flags."""

def dtypes() -> list[tuple[int, str, int, str | None]]: ...
def parse_reference(text: str, /) -> tuple[str, str, str, int, int, int]: ...
def encode_strings(shape: Shape, strings: list[bytes | str], /) -> bytes: ...
def decode_strings(data: bytes, count: int, /) -> list[bytes]: ...
