/* The input is a handle map and then, from the next pickle's header on, its source ranges. */
#include "tests/fuzz/table_checks.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const uint8_t *stop = memmem(data, size, ".\x80\x02", 3);
    size_t map_size = stop ? (size_t)(stop - data) + 1 : size;
    struct records records = {0};
    struct error error;
    records_copy(&records, RECORD_HANDLE_MAP, (struct bytes){data, map_size}, &error);
    records_copy(&records, RECORD_SOURCE_RANGES, (struct bytes){data + map_size, size - map_size},
                 &error);
    load_and_use(&records);
    return 0;
}
