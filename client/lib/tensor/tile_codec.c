/* A packed tile is two lists, with an entry for each number that has changed: how many unchanged
 * ones come before it, and its difference. Most differences are one step of the type, up or down.
 */
#include "client/lib/tensor/tile_codec.h"

#include <stdlib.h>
#include <zstd.h>

#define LONG_GAP 255 /* this much, and what the next byte says */
#define VARINT_MAX 5

/* A delta of more than this share of its tile saves less time than it takes to make. */
#define SHARE_MAX 4
/* The lists are measured after each line, and a gap can be the whole tile. */
#define LIST_MAX (TILE_BYTES_MAX / SHARE_MAX + TILE_BYTES_MAX / LONG_GAP + 4 * SCAN_LINE)
#define WORTH_PACKING 64
#define SAMPLES 8
#define PREFETCHED (2 * KIB)

struct tile_codec {
    const struct scanner *scanner;
    ZSTD_CCtx *packer; /* each is made when it is first needed */
    ZSTD_DCtx *unpacker;
    uint64_t masks[TILE_BYTES_MAX / SCAN_LINE + 1];
    uint8_t gaps[LIST_MAX];
    uint8_t differences[LIST_MAX];
    uint8_t packed[2 * (LIST_MAX + sizeof(uint32_t))];
};

struct tile_codec *tile_codec_new(const struct scanner *scanner)
{
    struct tile_codec *codec = malloc(sizeof(*codec));
    if (codec) {
        codec->scanner = scanner;
        codec->packer = NULL;
        codec->unpacker = NULL;
    }
    return codec;
}

void tile_codec_free(struct tile_codec *codec)
{
    if (!codec)
        return;
    ZSTD_freeCCtx(codec->packer);
    ZSTD_freeDCtx(codec->unpacker);
    free(codec);
}

static const uint8_t *in_base(const uint8_t *row, uintptr_t distance)
{
    return (const uint8_t *)((uintptr_t)row + distance);
}

/* The processor does not foresee the jump from one row to the next. */
static void prefetch_row(const struct tile *tile, size_t row, uintptr_t distance)
{
    for (size_t at = 0; row < tile->row_count && at < MIN(tile->row_bytes, PREFETCHED);
         at += SCAN_LINE)
        __builtin_prefetch(in_base(tile->rows[row], distance) + at);
}

uint64_t tile_digest(const struct tile_codec *codec, const struct tile *tile)
{
    uint64_t hashes[TILE_ROWS_MAX];
    for (size_t row = 0; row < tile->row_count; row++) {
        prefetch_row(tile, row + 2, 0);
        hashes[row] = codec->scanner->hash(tile->rows[row], tile->row_bytes);
    }
    return codec->scanner->hash((const uint8_t *)hashes, tile->row_count * sizeof(*hashes));
}

static inline uint32_t load(const uint8_t *at, unsigned unit)
{
    uint32_t number = 0;
    memcpy(&number, at, unit);
    return number;
}

/* Leaves only the bit of each changed number's first byte. */
static inline uint64_t changed_numbers(uint64_t mask, unsigned unit)
{
    if (unit >= 2)
        mask = (mask | mask >> 1) & 0x5555555555555555;
    return unit == 4 ? (mask | mask >> 2) & 0x1111111111111111 : mask;
}

/* So that a tile in which everything has changed costs next to nothing. */
static bool looks_rewritten(const struct tile_codec *codec, const struct tile *tile,
                            uintptr_t distance)
{
    size_t lines = tile->row_bytes / SCAN_LINE;
    size_t changes = 0;
    for (size_t i = 0; lines && i < SAMPLES; i++) {
        const uint8_t *line =
            tile->rows[i * tile->row_count / SAMPLES] + i * lines / SAMPLES * SCAN_LINE;
        uint64_t mask;
        codec->scanner->compare(line, in_base(line, distance), 1, &mask);
        changes += (size_t)__builtin_popcountll(changed_numbers(mask, tile->unit));
    }
    return changes * tile->unit > SAMPLES * SCAN_LINE / 2;
}

struct lists {
    uint8_t *gaps;
    uint8_t *differences;
    size_t next; /* the position after the last change, in numbers */
};

static inline void note_change(struct lists *lists, size_t position, uint32_t difference,
                               unsigned unit)
{
    size_t gap = position - lists->next;
    lists->next = position + 1;
    for (; gap >= LONG_GAP; gap -= LONG_GAP)
        *lists->gaps++ = LONG_GAP;
    *lists->gaps++ = (uint8_t)gap;

    unsigned unused = 32 - 8 * unit;
    int32_t steps = (int32_t)(difference << unused) >> unused;
    uint32_t zigzag = (uint32_t)steps << 1 ^ (uint32_t)(steps >> 31);
    for (; zigzag >= 0x80; zigzag >>= 7)
        *lists->differences++ = (uint8_t)(zigzag | 0x80);
    *lists->differences++ = (uint8_t)zigzag;
}

/* Inlined for each unit, which the compiler then knows. */
__attribute__((always_inline)) static inline bool list_changes(struct tile_codec *codec,
                                                               const struct tile *tile,
                                                               uintptr_t distance, unsigned unit,
                                                               struct lists *result)
{
    struct lists lists = *result;
    size_t budget = tile->row_count * tile->row_bytes / SHARE_MAX;
    size_t lines = tile->row_bytes / SCAN_LINE;
    for (size_t row = 0; row < tile->row_count; row++) {
        const uint8_t *new = tile->rows[row];
        const uint8_t *old = in_base(new, distance);
        size_t tail = lines * SCAN_LINE;
        prefetch_row(tile, row + 2, distance);
        codec->scanner->compare(new, old, lines, codec->masks);
        codec->masks[lines] = scan_bytes(new + tail, old + tail, tile->row_bytes - tail);
        for (size_t line = 0; line <= lines; line++) {
            for (uint64_t mask = changed_numbers(codec->masks[line], unit); mask;
                 mask &= mask - 1) {
                size_t at = line * SCAN_LINE + (size_t)__builtin_ctzll(mask);
                note_change(&lists, (row * tile->row_bytes + at) / unit,
                            load(new + at, unit) - load(old + at, unit), unit);
            }
            if ((size_t)(lists.gaps - codec->gaps + lists.differences - codec->differences) >
                budget)
                return false;
        }
    }
    *result = lists;
    return true;
}

/* A list follows a word that has twice its size, and one more if zstd has packed it. */
static uint8_t *add_list(struct tile_codec *codec, uint8_t *output, const uint8_t *list,
                         const uint8_t *end)
{
    size_t size = (size_t)(end - list);
    uint8_t *body = output + sizeof(uint32_t);
    bool tries = size >= WORTH_PACKING && (codec->packer || (codec->packer = ZSTD_createCCtx()));
    size_t packed = tries ? ZSTD_compressCCtx(codec->packer, body, size, list, size, 1) : 0;
    bool is_packed = tries && !ZSTD_isError(packed);
    uint32_t word = (uint32_t)(is_packed ? 2 * packed + 1 : 2 * size);
    memcpy(output, &word, sizeof(word));
    return is_packed ? body + packed : mempcpy(body, list, size);
}

bool tile_pack(struct tile_codec *codec, const struct tile *tile, uintptr_t distance,
               struct bytes *packed)
{
    struct lists lists = {codec->gaps, codec->differences, 0};
    if (looks_rewritten(codec, tile, distance) ||
        !(tile->unit == 1   ? list_changes(codec, tile, distance, 1, &lists)
          : tile->unit == 2 ? list_changes(codec, tile, distance, 2, &lists)
                            : list_changes(codec, tile, distance, 4, &lists)))
        return false;
    uint8_t *end = codec->packed;
    if (lists.next) {
        end = add_list(codec, end, codec->gaps, lists.gaps);
        end = add_list(codec, end, codec->differences, lists.differences);
    }
    *packed = (struct bytes){codec->packed, (size_t)(end - codec->packed)};
    return true;
}

static bool take_list(struct tile_codec *codec, struct bytes *input, uint8_t *room,
                      struct bytes *list)
{
    uint32_t word;
    if (input->size < sizeof(word))
        return false;
    memcpy(&word, input->data, sizeof(word));
    *list = (struct bytes){input->data + sizeof(word), word / 2};
    if (list->size > input->size - sizeof(word))
        return false;
    *input = (struct bytes){list->data + list->size, input->size - sizeof(word) - list->size};
    if (word % 2 == 0)
        return true;
    if (!codec->unpacker && !(codec->unpacker = ZSTD_createDCtx()))
        return false;
    *list = (struct bytes){
        room, ZSTD_decompressDCtx(codec->unpacker, room, LIST_MAX, list->data, list->size)};
    return !ZSTD_isError(list->size);
}

static inline bool take_difference(struct bytes *list, uint32_t *difference)
{
    uint32_t zigzag = 0;
    for (size_t i = 0; i < MIN(list->size, VARINT_MAX); i++) {
        zigzag |= (uint32_t)(list->data[i] & 0x7f) << 7 * i;
        if (list->data[i] < 0x80) {
            *list = (struct bytes){list->data + i + 1, list->size - i - 1};
            *difference = zigzag >> 1 ^ -(zigzag & 1);
            return true;
        }
    }
    return false;
}

__attribute__((always_inline)) static inline bool
apply_lists(const struct tile *tile, struct bytes gaps, struct bytes differences, unsigned unit)
{
    size_t row = 0;
    size_t at = 0;
    for (size_t i = 0; i < gaps.size; i++) {
        at += (size_t)gaps.data[i] * unit;
        if (gaps.data[i] == LONG_GAP)
            continue;
        for (; at >= tile->row_bytes && row < tile->row_count; at -= tile->row_bytes)
            row++;
        uint32_t difference;
        if (row == tile->row_count || !take_difference(&differences, &difference))
            return false;
        uint32_t number = load(tile->rows[row] + at, unit) + difference;
        memcpy(tile->rows[row] + at, &number, unit);
        at += unit;
    }
    return !differences.size;
}

bool tile_apply(struct tile_codec *codec, const struct tile *tile, struct bytes packed)
{
    struct bytes gaps;
    struct bytes differences;
    if (!packed.size)
        return true;
    if (!take_list(codec, &packed, codec->gaps, &gaps) ||
        !take_list(codec, &packed, codec->differences, &differences) || packed.size)
        return false;
    return tile->unit == 1   ? apply_lists(tile, gaps, differences, 1)
           : tile->unit == 2 ? apply_lists(tile, gaps, differences, 2)
                             : apply_lists(tile, gaps, differences, 4);
}
