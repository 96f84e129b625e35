/* How long a reader takes to plan the read of a sharded model, with no daemon: from the ranks'
 * manifests to one request for each. Every rank has a slab of rows of each of 1,000 tensors, and
 * the reader wants an eighth of the columns, so that it needs a piece of every shard.
 *
 * It fails unless 512 ranks take under a second, and at most twice as long each as 64 do. */
#include "client/lib/tensor/plan.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    TENSORS = 1000,
    RANKS_LEAST = 64,
    RANKS_MOST = 512,
    ROWS = 4096,
    COLUMNS = 1024,
    COLUMNS_READ = COLUMNS / 8,
    REPEATS = 5,
};

struct times {
    int64_t manifests;
    int64_t atlas;
    int64_t requests;
};

static char names[TENSORS][48];
static struct error error;

static void require(bool condition)
{
    if (condition)
        return;
    fprintf(stderr, "planning: %s\n", error.message);
    exit(EXIT_FAILURE);
}

static int64_t processor_time(void)
{
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static struct manifest *make_manifest(uint32_t rank, uint32_t ranks, int64_t *parsing)
{
    static struct tensord_tensor tensors[TENSORS];
    static struct tensord_shard shards[TENSORS];
    static uint8_t bytes[MIB];
    const uint64_t shape[] = {ROWS, COLUMNS};
    const uint64_t dims[] = {ROWS / ranks, COLUMNS};
    const uint64_t offset[] = {rank * dims[0], 0};
    uint64_t size = dims[0] * COLUMNS * 2;
    for (size_t i = 0; i < TENSORS; i++) {
        tensors[i] = (struct tensord_tensor){names[i], TENSORD_BFLOAT16, 2, dims, size,
                                             NULL,     MIB + i * size};
        shards[i] = (struct tensord_shard){shape, offset};
    }
    struct manifest_draft draft = {
        tensors, shards, TENSORS, {.rank = rank, .ranks = ranks, .run = "a"}};
    manifest_write(&draft, bytes);
    struct bytes written = {bytes, manifest_size(&draft)};
    int64_t start = processor_time();
    struct manifest *manifest = manifest_parse(written, MIB + TENSORS * size, &error);
    *parsing += processor_time() - start;
    require(manifest);
    return manifest;
}

/* Nothing is written to the destinations, so they need only addresses. */
static void make_requests(const struct atlas *atlas)
{
    static struct tensord_part wanted[TENSORS];
    static struct tensord_range places[TENSORS];
    static struct plan_source sources[RANKS_MOST];
    static const struct tensord_slice columns = {1, COLUMNS_READ, 2 * (uint64_t)COLUMNS_READ};
    uint64_t size = (uint64_t)ROWS * COLUMNS_READ * 2;
    for (size_t i = 0; i < TENSORS; i++) {
        places[i] = (struct tensord_range){.base = names, .offset = i * size, .length = size};
        wanted[i] = (struct tensord_part){names[i], &columns, 1, NULL, &places[i], 1, 0};
    }
    for (size_t i = 0; i < atlas->source_count; i++)
        sources[i] = (struct plan_source){.manifest = atlas->manifests[i], .host = i / 8};
    struct plan plan = {
        sources,          atlas->source_count,     .atlas = atlas,
        .wanted = wanted, .wanted_count = TENSORS, .host_count = atlas->source_count / 8};
    struct parts *parts = plan_describe(&plan, &error);
    require(parts && parts_route(parts, NULL, BLOCK_FOR_REQUEST, &error) &&
            plan_assign(&plan, parts, &error));
    for (size_t i = 0; i < plan.source_count; i++) {
        require(sources[i].selection.count == TENSORS ||
                error_set(&error, STATUS_INTERNAL, "rank %zu is not asked for every tensor", i));
        plan_source_release(&sources[i]);
    }
    free(plan.choices);
    parts_free(parts);
}

static struct times measure(uint32_t ranks)
{
    static struct manifest *manifests[RANKS_MOST];
    struct times times = {0};
    for (uint32_t rank = 0; rank < ranks; rank++)
        manifests[rank] = make_manifest(rank, ranks, &times.manifests);
    int64_t start = processor_time();
    struct atlas *atlas = atlas_new(manifests, ranks, &error);
    require(atlas);
    times.atlas = processor_time() - start;
    start = processor_time();
    require(atlas_fits(atlas, manifests, ranks));
    make_requests(atlas);
    times.requests = processor_time() - start;
    memo_unref(&atlas->memo);
    for (uint32_t rank = 0; rank < ranks; rank++)
        manifest_unref(manifests[rank]);
    return times;
}

static int64_t total_of(const struct times *times)
{
    return times->manifests + times->atlas + times->requests;
}

static int compare_times(const void *a, const void *b)
{
    return (total_of(a) > total_of(b)) - (total_of(a) < total_of(b));
}

int main(void)
{
    for (int i = 0; i < TENSORS; i++)
        snprintf(names[i], sizeof(names[i]), "model.layers.%d.block.%d.weight", i / 10, i % 10);
    printf("%d tensors; processor milliseconds, the median of %d runs\n", TENSORS, REPEATS);
    puts("ranks  manifests  tiling  first step  later steps  first step per rank");
    int64_t least = 0;
    int64_t most = 0;
    for (uint32_t ranks = RANKS_LEAST; ranks <= RANKS_MOST; ranks *= 2) {
        struct times runs[REPEATS];
        for (size_t i = 0; i < REPEATS; i++)
            runs[i] = measure(ranks);
        qsort(runs, REPEATS, sizeof(*runs), compare_times);
        const struct times *median = &runs[REPEATS / 2];
        most = total_of(median);
        least = least ? least : most;
        printf("%5u  %9.0f  %6.0f  %10.0f  %11.0f  %19.2f\n", ranks,
               (double)median->manifests / MILLISECOND, (double)median->atlas / MILLISECOND,
               (double)most / MILLISECOND, (double)median->requests / MILLISECOND,
               (double)most / MILLISECOND / ranks);
    }
    return most < SECOND && most / RANKS_MOST <= 2 * least / RANKS_LEAST ? EXIT_SUCCESS
                                                                         : EXIT_FAILURE;
}
