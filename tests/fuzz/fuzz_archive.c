/* The input is a PyTorch archive. */
#include "common/callstack/archive.h"
#include "tests/fuzz/table_checks.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct records records = {0};
    struct error error;
    if (archive_read_bytes((struct bytes){data, size}, &records, &error))
        load_and_use(&records);
    records_release(&records);
    return 0;
}
