#include "common/callstack/records.h"

#include <stdlib.h>

struct archive_record *records_add(struct records *records, enum record_kind kind, uint64_t size,
                                   struct error *error)
{
    if (size > RECORDS_SIZE_MAX || records->size + size > RECORDS_SIZE_MAX) {
        error_set(error, STATUS_INVALID_ARGUMENT, "the debug records take more than %llu MiB",
                  RECORDS_SIZE_MAX / MIB);
        return NULL;
    }
    struct archive_record *record = malloc(sizeof(*record) + size);
    if (!record) {
        error_no_memory(error);
        return NULL;
    }
    *record = (struct archive_record){.kind = kind, .size = size};
    *(records->last ? &records->last->next : &records->first) = record;
    records->last = record;
    records->size += sizeof(*record) + size;
    return record;
}

bool records_copy(struct records *records, enum record_kind kind, struct bytes content,
                  struct error *error)
{
    if (content.size == 0)
        return true;
    struct archive_record *record = records_add(records, kind, content.size, error);
    if (record)
        memcpy(record->data, content.data, content.size);
    return record != NULL;
}

void records_release(struct records *records)
{
    for (struct archive_record *record = records->first, *next; record; record = next) {
        next = record->next;
        free(record);
    }
    *records = (struct records){0};
}
