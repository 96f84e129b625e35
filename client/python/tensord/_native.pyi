"""libtensord's handles. Durations are nanoseconds; tensord.h says what each call does."""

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
# A key of a group, which of it, and where that goes.
Part: TypeAlias = tuple[str, Box | None, View]
# File, function, source, line, start, end, module class and module instance.
Frame: TypeAlias = tuple[str, str, str, int, int, int, str | None, str | None]

VERSION: str
ASYNC: int
NOTIFY: int
MORE: int
CHECKSUM: int
LEND: int
HAND_OVER: int
KEEP: int
DEAD: int
GROUP: int
NEWEST: int
NO_WAIT: int
FAIL_FAST: int
CONFIRM_LATER: int
PREFIX: int
ALL_STEPS: int
READ: int
PEEK: int
STAT: int
DECLINE: int
RENEW: int
MAP: int
OPEN: int

@final
class Block:
    """Shared memory, with the buffer protocol."""

    def region(self) -> Block: ...

@final
class Group:
    def entries(self) -> dict[str, Entry]: ...
    def metadata(self) -> bytes: ...

@final
class Op:
    """From `check` on, every method raises the operation's failure."""

    def wait(self, timeout: int = ..., /) -> bool: ...
    def wait_released(self, timeout: int = ..., /) -> bool: ...
    def done(self) -> bool: ...
    def release(self) -> int: ...
    def id(self) -> int: ...
    def cancel(self) -> None: ...
    def finish(
        self, flags: int, site: Site, space: None, name: None, step: int, code: int, message: str, /
    ) -> Op: ...
    def check(self) -> None: ...
    def entry(self) -> Entry | None: ...
    def details(self) -> tuple[int, bytes]: ...
    def count(self) -> int: ...
    def json(self) -> bytes: ...
    def reference(self) -> str | None: ...
    def group(self) -> Group | None: ...
    def memory(self) -> tuple[Any, int]: ...

@final
class Connection:
    def publish(
        self,
        flags: int,
        site: Site,
        space: str | None,
        name: str,
        step: int,
        content: View | dict[str, View] | None,
        readers: int,
        keep_last: int,
        ttl: int,
        user_data: bytes | None,
        group_metadata: bytes | None,
        /,
    ) -> Op: ...
    def receive(
        self,
        flags: int,
        site: Site,
        space: str | None,
        name: str | None,
        step: int,
        peer: str | None,
        reference: str | None,
        mode: int,
        timeout: int,
        out: View | None = ...,
        selection: tuple[int, Shape, Box | None] | None = ...,
        parts: tuple[Group, list[Part]] | None = ...,
        ttl: int = ...,
        /,
    ) -> Op: ...
    def fail(
        self,
        flags: int,
        site: Site,
        space: str | None,
        name: str,
        step: int,
        code: int,
        message: str,
        ttl: int,
        /,
    ) -> Op: ...
    def remove(self, flags: int, site: Site, space: str | None, name: str, step: int, /) -> Op: ...
    def promise(self, flags: int, site: Site, space: str | None, name: str, step: int, /) -> Op: ...
    def query(
        self,
        flags: int,
        site: Site,
        space: str | None,
        name: str | None,
        step: int,
        topic: str,
        argument: str | None,
        timeout: int,
        /,
    ) -> Op: ...
    def alloc(self, size: int, /) -> Block: ...
    def intern_stack(self, frames: list[Frame], /) -> Site: ...
    def add_archive(self, archive: bytes, /) -> int: ...
    def poll(self, timeout: int, /) -> list[int]: ...
    def daemon(self) -> tuple[str, str, str, str]: ...
    def memory(self) -> tuple[int, int, int, int]: ...
    def flush(self) -> None: ...
    def trim(self) -> None: ...
    def close(self) -> None: ...

def connect(
    socket: str | None, process: str | None, space: str | None, timeout: int, idle_bytes: int, /
) -> Connection: ...
def stack_key(module_call: object, /) -> bytes: ...
def address(buffer: object, /) -> int: ...
def dlpack(capsule: object, /) -> tuple[int, int, Shape, Shape | None]: ...
def dtypes() -> list[tuple[int, str, int, str | None]]: ...
def parse_reference(text: str, /) -> tuple[str, str, str, int, int, int]: ...
def encode_strings(shape: Shape, strings: list[bytes | str], /) -> bytes: ...
def decode_strings(data: bytes, count: int, /) -> list[bytes]: ...
