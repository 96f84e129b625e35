/* What libtensord parses: a group's manifest, a watch's news, a string tensor and a reference. */
#include "client/lib/flow/census.h"
#include "client/lib/op/reference.h"
#include "client/lib/tensor/plan.h"

#include <stdlib.h>

#define PAYLOAD_SIZE MIB

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static uint64_t sum_within(const struct range_array *ranges, uint64_t limit)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < ranges->count; i++) {
        const struct tensord_range *range = &ranges->items[i];
        assert(range->offset + (range->count - 1) * range->stride + range->length <= limit);
        bytes += range->count * range->length;
    }
    return bytes;
}

/* A plan that succeeds reads only the payload, and fills exactly its destination. */
static void try_plan(const struct atlas *atlas, const struct tensord_tensor *whole)
{
    static uint8_t unused;
    struct plan_source source = {.manifest = atlas->manifests[0]};
    struct tensord_part wanted = {whole->name, .data = &unused, .bytes = whole->bytes};
    struct plan plan = {&source,        1, .atlas = atlas, .wanted = &wanted, .wanted_count = 1,
                        .host_count = 1};
    struct error error;
    struct parts *parts = plan_describe(&plan, &error);
    if (parts && parts_route(parts, NULL, BLOCK_FOR_REQUEST, &error) &&
        plan_assign(&plan, parts, &error)) {
        assert(sum_within(&source.selection, PAYLOAD_SIZE) == whole->bytes);
        assert(sum_within(&source.destination, whole->bytes) == whole->bytes);
    }
    plan_source_release(&source);
    free(plan.choices);
    parts_free(parts);
}

static void try_atlas(struct manifest *manifest)
{
    struct error error;
    struct atlas *atlas = atlas_new(&manifest, 1, &error);
    if (!atlas)
        return;
    atlas_check_coverage(atlas, NULL, &error);
    manifest_unref(atlas_describe(atlas, &manifest->notes, &error));
    for (size_t i = 0; i < atlas->count; i++)
        try_plan(atlas, &atlas->entries[i].tiling.whole);
    memo_unref(&atlas->memo);
}

static void try_news(struct bytes input)
{
    Pb__News *news = pb__news__unpack(NULL, input.size, input.data);
    if (!news)
        return;
    struct census census = {&(struct census_host){.is_up = true}, .host_count = 1};
    struct candidate candidate;
    struct error error;
    assert(census_add(&census, 0, 1, news, SECOND, &error));
    if (census_choose(&census, CHOOSE_INCOMPLETE, &candidate))
        assert(strlen(census_missing_ranks(&census, &candidate).text) > strlen("rank "));
    if (census_choose(&census, CHOOSE_LATEST, &candidate)) {
        assert(candidate.ranks_found == MAX(candidate.edition.ranks, 1));
        census_pass(&census, &candidate);
    }
    census_release(&census);
    pb__news__free_unpacked(news, NULL);
}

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
    if (manifest->notes.ranks)
        try_atlas(manifest);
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
    try_news(input);
    try_strings(input);
    try_reference(input);
    return 0;
}
