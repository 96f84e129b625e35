/* The parts of a delta that need no daemon: scanners, grids and the packing of a tile. */
#include "client/lib/tensor/tile_codec.h"
#include "tests/unit/suite.h"

#include <stdlib.h>

#define ROWS 64
#define PITCH 1100

static uint8_t old[ROWS][PITCH];
static uint8_t new[ROWS][PITCH];

/* One byte in `rarity` changes. */
static void fill(unsigned seed, unsigned rarity)
{
    for (size_t i = 0; i < sizeof(old); i++) {
        old[i / PITCH][i % PITCH] = new[i / PITCH][i % PITCH] = (uint8_t)rand_r(&seed);
        if (rand_r(&seed) % rarity == 0)
            new[i / PITCH][i % PITCH] ^= (uint8_t)(1 << rand_r(&seed) % 8);
    }
}

static struct tile tile_of(uint8_t (*matrix)[PITCH], uint8_t **rows, size_t width, unsigned unit)
{
    for (size_t row = 0; row < ROWS; row++)
        rows[row] = matrix[row] + 3;
    return (struct tile){rows, ROWS, width / unit * unit, unit};
}

START_TEST(the_best_scanner_agrees_with_the_plain_one)
{
    fill((unsigned)_i, 1 + (unsigned)_i * (unsigned)_i);
    uint64_t masks[2][PITCH / SCAN_LINE];
    plain_scanner.compare(old[_i] + _i, new[_i] + _i, 16, masks[0]);
    scanner_best()->compare(old[_i] + _i, new[_i] + _i, 16, masks[1]);
    ck_assert_mem_eq(masks[0], masks[1], 16 * sizeof(uint64_t));
    for (size_t bit = 0; bit < (size_t)16 * SCAN_LINE; bit++)
        ck_assert_int_eq(masks[0][bit / 64] >> bit % 64 & 1,
                         old[_i][_i + bit] != new[_i][_i + bit]);
    size_t size = (size_t)_i * _i * _i;
    ck_assert_uint_eq(plain_scanner.hash(*old, size), scanner_best()->hash(*old, size));
}
END_TEST

START_TEST(a_packed_tile_turns_the_old_bytes_into_the_new)
{
    static const unsigned rarities[] = {30, 200, 5000, INT_MAX};
    fill((unsigned)_i, rarities[_i % 4]);
    uint8_t *rows[2][ROWS];
    size_t width = 1000 + (size_t)_i;
    struct tile before = tile_of(old, rows[0], width, 1U << _i % 3);
    struct tile after = tile_of(new, rows[1], width, before.unit);
    struct tile_codec *packer = tile_codec_new(scanner_best());
    struct tile_codec *unpacker = tile_codec_new(&plain_scanner);
    struct bytes packed;
    ck_assert(tile_pack(packer, &after, (uintptr_t)old - (uintptr_t) new, &packed));
    ck_assert_int_eq(packed.size == 0, tile_digest(packer, &before) == tile_digest(packer, &after));
    ck_assert(tile_apply(unpacker, &before, packed));
    for (size_t row = 0; row < ROWS; row++)
        ck_assert_mem_eq(before.rows[row], after.rows[row], before.row_bytes);
    ck_assert_uint_eq(tile_digest(unpacker, &before), tile_digest(packer, &after));
    tile_codec_free(packer);
    tile_codec_free(unpacker);
}
END_TEST

START_TEST(a_tile_with_many_changes_is_not_packed)
{
    fill(1, (unsigned)_i);
    uint8_t *rows[ROWS];
    struct tile tile = tile_of(new, rows, 1024, 2);
    struct tile_codec *codec = tile_codec_new(scanner_best());
    ck_assert(!tile_pack(codec, &tile, (uintptr_t)old - (uintptr_t) new, &(struct bytes){0}));
    tile_codec_free(codec);
}
END_TEST

START_TEST(every_grid_covers_its_tensor_with_tiles_that_fit)
{
    unsigned seed = (unsigned)_i;
    static const uint32_t dtypes[] = {TENSORD_UINT8, TENSORD_BFLOAT16, TENSORD_COMPLEX128};
    uint64_t dims[3];
    struct tensord_tensor tensor = {
        .dtype = dtypes[_i % 3], .rank = rand_r(&seed) % 4, .dims = dims};
    tensor.bytes = tensord_dtype_bits(tensor.dtype) / 8;
    for (size_t i = 0; i < tensor.rank; i++)
        tensor.bytes *= dims[i] = 1 + rand_r(&seed) % (1U << rand_r(&seed) % (30 / tensor.rank));
    struct grid grid = grid_of(&tensor);
    ck_assert_uint_eq(grid_band_start(&grid, grid.bands) * grid_strip_start(&grid, grid.strips),
                      tensor.bytes);
    uint64_t tallest = howmany(grid.rows, grid.bands);
    ck_assert(grid.bands <= grid.rows && tallest <= TILE_ROWS_MAX);
    ck_assert(grid.strips <= STRIPS_USUALLY_MAX || tallest == 1);
    for (uint64_t strip = 0; strip < MIN(grid.strips, 64); strip++) {
        uint64_t width = grid_strip_start(&grid, strip + 1) - grid_strip_start(&grid, strip);
        ck_assert(width && width % grid.unit == 0 && width * tallest <= TILE_BYTES_MAX);
    }
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, the_best_scanner_agrees_with_the_plain_one, 0, 20);
    tcase_add_loop_test(tests, a_packed_tile_turns_the_old_bytes_into_the_new, 0, 24);
    tcase_add_loop_test(tests, a_tile_with_many_changes_is_not_packed, 1, 6);
    tcase_add_loop_test(tests, every_grid_covers_its_tensor_with_tiles_that_fit, 0, 60);
}
