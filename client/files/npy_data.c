/* Brings the data of a .npy file into C order and this machine's byte order. */
#include "client/files/npy.h"

#include <stdlib.h>

/* A Fortran-order file is a series of columns, each running along the first dimension. Several are
 * placed together, so that a cache line of the result is filled while it is at hand. */
#define COLUMNS_AT_ONCE 64
#define COLUMN_BUFFER_SIZE (16 * MIB)

struct column_walk {
    const struct tensor_meta *meta;
    uint64_t strides[TENSOR_DIMS_MAX]; /* of the result, in bytes */
    uint64_t index[TENSOR_DIMS_MAX];
    uint64_t offset;
};

/* Where the next column begins in the result. */
static uint64_t next_column(struct column_walk *walk)
{
    uint64_t offset = walk->offset;
    for (size_t i = 1; i < walk->meta->rank; i++) {
        walk->offset += walk->strides[i];
        if (++walk->index[i] < walk->meta->dims[i])
            break;
        walk->offset -= walk->strides[i] * walk->index[i];
        walk->index[i] = 0;
    }
    return offset;
}

static void place_columns(struct column_walk *walk, const uint8_t *columns, size_t count,
                          size_t item_size, uint8_t *into)
{
    uint64_t offsets[COLUMNS_AT_ONCE];
    for (size_t i = 0; i < count; i++)
        offsets[i] = next_column(walk);

    uint64_t rows = walk->meta->dims[0];
    for (uint64_t row = 0; row < rows; row++, into += walk->strides[0])
        for (size_t i = 0; i < count; i++)
            memcpy(into + offsets[i], columns + (i * rows + row) * item_size, item_size);
}

static bool read_transposed(struct source *source, const struct npy_header *header, uint8_t *into,
                            struct error *error)
{
    const struct tensor_meta *meta = &header->meta;
    struct column_walk walk = {.meta = meta};
    uint64_t stride = header->item_size;
    for (size_t i = meta->rank; i-- > 0; stride *= meta->dims[i])
        walk.strides[i] = stride;

    uint64_t column_size = meta->dims[0] * header->item_size;
    uint64_t at_once = MIN(MAX(COLUMN_BUFFER_SIZE / column_size, 1), COLUMNS_AT_ONCE);
    uint8_t *columns = malloc(at_once * column_size);
    if (!columns)
        return error_no_memory(error);

    uint64_t left = meta->bytes / column_size;
    while (left > 0) {
        size_t count = MIN(left, at_once);
        if (!source_read(source, columns, count * column_size, error))
            break;
        place_columns(&walk, columns, count, header->item_size, into);
        left -= count;
    }
    free(columns);
    return left == 0;
}

static void swap_bytes(const struct npy_header *header, uint8_t *data)
{
    size_t unit = header->kind == 'S'   ? 1
                  : header->kind == 'U' ? 4
                  : header->kind == 'c' ? header->item_size / 2
                                        : header->item_size;
    for (uint64_t at = 0; unit > 1 && at < header->meta.bytes; at += unit) {
        for (uint8_t *low = data + at, *high = low + unit - 1; low < high; low++, high--) {
            uint8_t kept = *low;
            *low = *high;
            *high = kept;
        }
    }
}

bool npy_read_data(struct source *source, const struct npy_header *header, void *into,
                   struct error *error)
{
    bool is_transposed = header->is_fortran && header->meta.rank > 1 && header->meta.bytes > 0;
    if (!(is_transposed ? read_transposed(source, header, into, error)
                        : source_read(source, into, header->meta.bytes, error)))
        return false;
    if (header->is_swapped)
        swap_bytes(header, into);
    return source_expect_end(source, error);
}
