#include "client/files/npy_strings.h"
#include "common/dtype.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void read_array(struct source *source, size_t size, struct error *error)
{
    struct npy_header header;
    if (!npy_read_header(source, &header, error) || header.meta.bytes > size)
        return;
    assert(tensor_meta_check(&header.meta, error));
    uint8_t *items = malloc(MAX(header.meta.bytes, 1));
    if (npy_read_data(source, &header, items, error)) {
        assert(source->position == size);
        struct tensord_string *strings = calloc(size + 1, sizeof(*strings));
        if (header.meta.dtype == DTYPE_STRING)
            npy_strings_unpad(&header, items, strings, error);
        free(strings);
    }
    free(items);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct source source;
    struct error error;
    if (source_adopt(&source, fmemopen((void *)data, size, "r"), NULL, &error))
        read_array(&source, size, &error);
    source_close(&source);
    return 0;
}
