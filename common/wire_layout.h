/* Where TensorFlow's fields lie, for the encoder and the decoder. All are little-endian. */
#pragma once

#include "common/wire.h"

#include <endian.h>

enum {
    AT_TYPE = 0,
    AT_NAME_SIZE = 4,
    AT_NAME = 6,
    AT_STEP = 518,
    AT_REQUEST_INDEX = 526,
    AT_REMOTE_ADDR = 534,
    AT_CHECKSUM = 534,
    AT_RKEY = 542,
    AT_IS_DEAD = 546,
    AT_DATA_TYPE = 547,
    AT_DIMS = 551,
    AT_SHAPE_DATA_TYPE = 564,
    AT_RANK = 565,
    AT_SHAPE_TAG = 566,
    AT_ELEMENTS = 567,
    AT_TENSOR_BYTES = 575,
};

/* A status, a trailer and a notice each follow a size of this many bytes. */
#define SIZE_PREFIX 4
#define NOTICE_HEAD 4

struct shape_form {
    size_t max_rank;
    size_t width;
    uint64_t max_dim;
};

/* By tag. The next tag means a pointer to the dimensions, which is of no use to a peer. */
static const struct shape_form shape_forms[] = {{6, 2, UINT16_MAX - 2}, {3, 4, UINT32_MAX - 2}};
#define SHAPE_TAG_OUT_OF_LINE 2

static inline uint64_t load_le(const uint8_t *at, size_t width)
{
    uint64_t value = 0;
    memcpy(&value, at, width);
    return le64toh(value);
}

static inline void store_le(uint8_t *at, size_t width, uint64_t value)
{
    value = htole64(value);
    memcpy(at, &value, width);
}

static inline bool is_request(enum wire_type type)
{
    return type == WIRE_TENSOR_REQUEST || type == WIRE_TENSOR_RE_REQUEST;
}

static inline bool is_notice(enum wire_type type)
{
    return type >= WIRE_SETTLE;
}
