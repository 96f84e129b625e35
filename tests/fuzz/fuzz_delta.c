/* Applies any bytes to a tile. Each row is an allocation of its own, so ASan sees a stray write. */
#include "client/lib/tensor/tile_codec.h"

#include <stdlib.h>
#include <zstd.h>

#define ROWS_MAX 8

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static uint8_t *add_list(uint8_t *output, const uint8_t *list, size_t size, bool packs)
{
    size_t stored =
        packs ? ZSTD_compress(output + 4, ZSTD_compressBound(size), list, size, 1) : size;
    uint32_t word = (uint32_t)(2 * stored + packs);
    memcpy(output, &word, sizeof(word));
    if (!packs)
        memcpy(output + 4, list, size);
    return output + 4 + stored;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct tile_codec *codec;
    if (size < 3)
        return 0;
    codec = codec ? codec : tile_codec_new(scanner_best());
    uint8_t *rows[ROWS_MAX];
    struct tile tile = {rows, 1 + data[0] % ROWS_MAX, 0, 1U << data[0] / ROWS_MAX % 3};
    tile.row_bytes = (1U + data[1]) * (size_t)tile.unit;
    for (size_t i = 0; i < tile.row_count; i++)
        rows[i] = calloc(1, tile.row_bytes);
    struct bytes input = {data + 3, size - 3};
    tile_apply(codec, &tile, input);

    /* The same bytes as two well-framed lists, which chance would seldom give. */
    size_t gaps = MIN(data[2] / 2U, input.size);
    uint8_t *framed = malloc(2 * ZSTD_compressBound(size) + 8);
    uint8_t *end = add_list(framed, input.data, gaps, data[2] % 2);
    end = add_list(end, input.data + gaps, input.size - gaps, false);
    tile_apply(codec, &tile, (struct bytes){framed, (size_t)(end - framed)});
    free(framed);
    for (size_t i = 0; i < tile.row_count; i++)
        free(rows[i]);
    return 0;
}
