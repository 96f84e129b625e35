"""Runs the kernel's real text in an interpreter, as the test driver only runs its equal in C."""

import random
import struct

import ptx
import pytest

TEXT = ptx.kernel_macro("CUDA_KERNEL_TEXT")
BLOCKS = ptx.kernel_macro("CUDA_KERNEL_BLOCKS")
THREADS = ptx.kernel_macro("CUDA_KERNEL_THREADS")

# Each crosses a multiple of 4 GiB early on, which arithmetic in 32 bits would not survive.
TABLE, SOURCES, DESTINATIONS = (0x7F00_0000_0000 + (n << 32) - 48 for n in (1, 2, 3))


class Memory:
    """Has only the bytes of the table and the pieces, and takes each destination's byte once."""

    def __init__(self, rng, shapes):
        self.readable, self.unwritten, self.store_sizes = {}, {}, set()
        table, cursor = b"", 0
        for to_skew, from_skew, size in shapes:
            to, source = DESTINATIONS + cursor + to_skew, SOURCES + cursor + from_skew
            cursor += (size + 47) // 16 * 16
            data = rng.randbytes(size)
            self.readable.update(enumerate(data, source))
            self.unwritten.update(enumerate(data, to))
            table += struct.pack("<3Q", to, source, size)
        self.readable.update(enumerate(table, TABLE))

    def load(self, address, size):
        try:
            return bytes(self.readable[at] for at in range(address, address + size))
        except KeyError:
            raise ptx.Fault(f"a stray read at {address:#x}") from None

    def store(self, address, data):
        self.store_sizes.add(len(data))
        for at, value in enumerate(data, address):
            if self.unwritten.pop(at, None) != value:
                raise ptx.Fault(f"a stray, repeated or wrong write at {at:#x}")


def copy(shapes, blocks, threads, text=TEXT):
    memory = Memory(random.Random(len(shapes)), shapes)
    ptx.Kernel(text).launch(blocks, threads, (TABLE, len(shapes)), memory)
    if memory.unwritten:
        raise ptx.Fault(f"{len(memory.unwritten)} bytes were not written")
    return memory


def random_shapes(seed, count, most_units):
    rng = random.Random(seed)
    widths = rng.choices([1, 4, 16], k=count)
    return [
        (
            rng.randrange(0, 16, width),
            rng.randrange(0, 16, width),
            width * rng.randrange(most_units),
        )
        for width in widths
    ]


@pytest.mark.parametrize(
    ("shape", "width"),
    [((0, 0, 16 * units), 16) for units in (1, 31, 32, 33, 256)]
    + [(shape, 4) for shape in [(4, 0, 528), (0, 8, 528), (0, 0, 516), (12, 12, 4)]]
    + [(shape, 1) for shape in [(1, 0, 48), (0, 2, 48), (0, 0, 33), (0, 0, 1), (3, 3, 1021)]],
)
def test_a_piece_moves_in_the_widest_units_that_fit(shape, width):
    assert copy([shape], 1, 64).store_sizes == {width}


@pytest.mark.parametrize("shapes", [[], [(0, 0, 0), (1, 0, 0)]])
def test_nothing_to_copy_touches_nothing(shapes):
    assert not copy(shapes, 2, 32).store_sizes


@pytest.mark.parametrize(("seed", "blocks", "threads"), [(1, 1, 32), (2, 3, 96), (3, 5, 64)])
def test_seeded_tables(seed, blocks, threads):
    assert copy(random_shapes(seed, 41, 100), blocks, threads).store_sizes == {1, 4, 16}


def test_the_real_launch_with_more_pieces_than_warps():
    shapes = random_shapes(4, BLOCKS * THREADS // 32 + 37, 40)
    assert copy(shapes, BLOCKS, THREADS).store_sizes == {1, 4, 16}


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("%at, %at, 512", "%at, %at, 1024", "not written"),
        ("%at, %at, 128", "%at, %at, 64", "repeated"),
        ("%address, 15", "%address, 7", "misaligned|stray"),
        ("%piece, 24", "%piece, 16", "stray"),
        ("mul.wide", "mul.lo", "do not fit"),
    ],
)
def test_a_planted_mistake_is_noticed(right, wrong, fault):
    assert right in TEXT
    with pytest.raises(ptx.Fault, match=fault):
        copy([(0, 0, 1040), (4, 4, 260), (8, 8, 32)], 1, 32, TEXT.replace(right, wrong))
