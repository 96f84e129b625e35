/* The undecoded records that a debug table is made from. */
#pragma once

#include "common/error.h"

#define RECORDS_SIZE_MAX (128 * MIB)

enum record_kind {
    RECORD_TOP_CLASS,     /* the qualified name of the outermost module's class */
    RECORD_HANDLE_MAP,    /* callstack_debug_map.pkl */
    RECORD_SOURCE_RANGES, /* a .debug_pkl; there may be many */
};

struct archive_record {
    struct archive_record *next;
    enum record_kind kind;
    size_t size;
    uint8_t data[];
};

/* All zeros is an empty list. */
struct records {
    struct archive_record *first;
    struct archive_record *last;
    size_t size; /* of the memory that they take */
};

static inline struct bytes record_bytes(const struct archive_record *record)
{
    return (struct bytes){record->data, record->size};
}

/* Appends a record for the caller to fill. */
struct archive_record *records_add(struct records *records, enum record_kind kind, uint64_t size,
                                   struct error *error);

/* Appends a copy of `content`, unless that is empty. */
bool records_copy(struct records *records, enum record_kind kind, struct bytes content,
                  struct error *error);

void records_release(struct records *records);
