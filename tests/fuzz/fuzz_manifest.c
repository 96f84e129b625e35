/* What libtensord parses: a group's manifest, a string tensor and a reference. */
#include "client/lib/op/reference.h"
#include "client/lib/tensor/manifest.h"

#include <stdlib.h>

#define PAYLOAD_SIZE MIB

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void try_manifest(struct bytes input)
{
    struct error error;
    struct manifest *manifest = manifest_parse(input, PAYLOAD_SIZE, &error);
    if (!manifest)
        return;
    assert(manifest_size(&(struct manifest_draft){manifest->tensors, NULL, manifest->count,
                                                  manifest->notes}) == input.size);
    for (size_t i = 0; i < manifest->count; i++) {
        const struct tensord_tensor *tensor = &manifest->tensors[i];
        assert(manifest->notes.ranks || manifest_find(manifest, tensor->name) == tensor);
        assert(tensor->bytes <= PAYLOAD_SIZE && tensor->offset <= PAYLOAD_SIZE - tensor->bytes);

        struct tensord_slice half = {tensor->rank / 2, 0,
                                     tensor->rank ? tensor->dims[tensor->rank / 2] / 2 : 0};
        struct tensord_range *ranges;
        size_t count;
        tensord_slice_ranges(tensor->dtype, tensor->dims, tensor->rank, &half, 1, NULL, &ranges,
                             &count, NULL);
        for (const struct tensord_range *range = ranges; count--; range++)
            assert(range->offset + (range->count - 1) * range->stride + range->length <=
                   tensor->bytes);
        free(ranges);
    }
    manifest_unref(manifest);
}

static void try_strings(struct bytes input)
{
    struct tensord_string strings[3];
    for (size_t count = 0; count <= ARRAY_SIZE(strings); count++)
        if (tensord_strings_decode(input.data, input.size, strings, count, NULL) == TENSORD_OK)
            for (size_t i = 0; i < count; i++)
                assert((const uint8_t *)strings[i].data + strings[i].size <=
                       input.data + input.size);
}

static void try_reference(struct bytes input)
{
    char *text = strndup((const char *)input.data, input.size);
    struct tensord_reference first;
    struct tensord_reference second;
    struct error error;
    if (reference_parse(text, &first, &error)) {
        free(text);
        text = reference_format(&(struct op_key){first.address, first.space, first.name, first.step,
                                                 first.boot, first.publication});
        assert(reference_parse(text, &second, &error) && strcmp(first.name, second.name) == 0);
    }
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct bytes input = {data, size};
    try_manifest(input);
    try_strings(input);
    try_reference(input);
    return 0;
}
