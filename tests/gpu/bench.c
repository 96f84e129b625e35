/* Staging beside bare copies: bench SOCKET OTHER_SOCKET [MIB [BLOCKS]]. The sockets are those of
 * two daemons that can reach each other. Each figure is the median of rounds that take turns. */
#include "client/lib/tensord.h"
#include "common/util.h"
#include "tests/gpu/cuda_support.h"

#include <stdio.h>
#include <stdlib.h>

#define ROUNDS 7
#define WARM_UP_ROUNDS 2
#define BLOCK_BYTES 4096

static struct {
    uint64_t size;
    uint32_t block_count;
    struct test_gpu *gpu;
    uint8_t *source; /* these two are in the GPU, and the first also serves as a paged cache */
    uint8_t *target;
    uint8_t *pinned;
    uint32_t *indexes;
    cuda_address *in_cache;
    cuda_address *in_host;
    size_t *sizes;

    tensord_client *writer;
    tensord_client *readers[2]; /* on the writer's host, and on the other */
    struct tensord_daemon_info home;
    tensord_block *stage;
    tensord_block *lent;
    tensord_block *buffers[2];
    int64_t step;
} bench;

static tensord_error *failure;

static void must(tensord_status status)
{
    if (status == TENSORD_OK)
        return;
    fprintf(stderr, "bench: %s\n", tensord_error_message(failure));
    exit(1);
}

static struct tensord_range flat(void *base, uint64_t size)
{
    return (struct tensord_range){base, .length = size};
}

static struct tensord_range blocks(void)
{
    return (struct tensord_range){bench.source,      0,           BLOCK_BYTES,
                                  bench.block_count, BLOCK_BYTES, bench.indexes};
}

static uint64_t bytes_of_blocks(void)
{
    return (uint64_t)bench.block_count * BLOCK_BYTES;
}

static int64_t bare_copy(int to_gpu)
{
    int64_t start = monotonic_now();
    test_gpu_copy(bench.gpu, to_gpu ? bench.target : bench.pinned,
                  to_gpu ? bench.pinned : bench.source, bench.size);
    return monotonic_now() - start;
}

static int64_t plain_batch(int to_gpu)
{
    cuda_address *to = to_gpu ? bench.in_cache : bench.in_host;
    cuda_address *from = to_gpu ? bench.in_host : bench.in_cache;
    void *stream = bench.gpu->stream;
    struct cuda_copy_attributes order = {.source_order = NV_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    test_gpu_enter(bench.gpu);
    int64_t start = monotonic_now();
    if (cu.cuMemcpyBatchAsync_v2)
        CUDA_MUST(cu.cuMemcpyBatchAsync_v2(to, from, bench.sizes, bench.block_count, &order,
                                           &(size_t){0}, 1, stream));
    for (size_t i = 0; !cu.cuMemcpyBatchAsync_v2 && i < bench.block_count; i++)
        CUDA_MUST(cu.cuMemcpyAsync(to[i], from[i], BLOCK_BYTES, stream));
    CUDA_MUST(cu.cuStreamSynchronize(stream));
    int64_t time = monotonic_now() - start;
    test_gpu_leave();
    return time;
}

static void publish(struct tensord_range range, uint64_t size, uint64_t flags, tensord_op **op)
{
    must(tensord_publish(bench.writer,
                         TENSORD_OPTIONS(publish, .flags = flags, .name = "bench",
                                         .step = ++bench.step, .dtype = TENSORD_UINT8,
                                         TENSORD_SHAPE(size), .ranges = &range, .range_count = 1),
                         op, &failure));
}

static int64_t snapshot(int of_blocks)
{
    tensord_op *op;
    int64_t start = monotonic_now();
    publish(of_blocks ? blocks() : flat(bench.source, bench.size),
            of_blocks ? bytes_of_blocks() : bench.size, TENSORD_GPU, &op);
    int64_t time = monotonic_now() - start;
    if (tensord_op_result(op)->warning)
        fprintf(stderr, "bench: %s\n", tensord_op_result(op)->warning);
    tensord_op_free(op);
    must(tensord_remove(bench.writer, TENSORD_OPTIONS(key, .name = "bench", .step = bench.step),
                        NULL, &failure));
    return time;
}

/* The copy that a receive makes of each slice. */
static int64_t upload(int of_blocks)
{
    struct tensord_range to = of_blocks ? blocks() : flat(bench.target, bench.size);
    struct tensord_range from =
        flat(tensord_block_data(bench.stage), of_blocks ? bytes_of_blocks() : bench.size);
    int64_t start = monotonic_now();
    must(tensord_copy(
        bench.writer,
        TENSORD_OPTIONS(copy, .to = &to, .to_count = 1, .from = &from, .from_count = 1), NULL,
        &failure));
    return monotonic_now() - start;
}

static int64_t transfer(int host, void *from, void *to, uint64_t flags)
{
    tensord_op *loan;
    int64_t start = monotonic_now();
    publish(flat(from, bench.size), bench.size, flags | TENSORD_LEND, &loan);
    must(tensord_receive(bench.readers[host],
                         TENSORD_OPTIONS(receive, .flags = flags, .name = "bench",
                                         .peer = host ? bench.home.address : NULL,
                                         .step = bench.step, .data = to, .bytes = bench.size),
                         NULL, &failure));
    int64_t time = monotonic_now() - start;
    tensord_wait_released(loan, TENSORD_FOREVER);
    tensord_op_free(loan);
    return time;
}

static int64_t gpu_to_gpu(int host)
{
    return transfer(host, bench.source, bench.target, TENSORD_GPU);
}

static int64_t slowest_stage(int host)
{
    int64_t down = bare_copy(false);
    int64_t up = bare_copy(true);
    int64_t across =
        transfer(host, tensord_block_data(bench.lent), tensord_block_data(bench.buffers[host]), 0);
    return MAX(MAX(down, up), across);
}

static int compare_times(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

static void compare(const char *label, int64_t (*ours)(int), int our_argument, int64_t (*peer)(int),
                    int argument, uint64_t bytes, double target)
{
    int64_t times[2][ROUNDS];
    for (int round = -WARM_UP_ROUNDS; round < ROUNDS; round++) {
        times[0][MAX(round, 0)] = ours(our_argument);
        times[1][MAX(round, 0)] = peer(argument);
    }
    double speeds[2];
    for (int i = 0; i < 2; i++) {
        qsort(times[i], ROUNDS, sizeof(int64_t), compare_times);
        int64_t median = times[i][ROUNDS / 2];
        speeds[i] = (double)bytes / (double)median;
    }
    double ratio = speeds[0] / speeds[1];
    printf("%-50s %7.2f %7.2f %6.2f %6.2f  %s\n", label, speeds[0], speeds[1], ratio, target,
           test_driver.count ? "-"
           : ratio >= target ? "met"
                             : "MISSED");
}

static void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count, size);
    if (!memory)
        abort();
    return memory;
}

/* Every other block, in an order that has no runs. */
static void choose_blocks(void)
{
    uint32_t count = bench.block_count;
    bench.indexes = allocate(count, sizeof(uint32_t));
    bench.in_cache = allocate(count, sizeof(cuda_address));
    bench.in_host = allocate(count, sizeof(cuda_address));
    bench.sizes = allocate(count, sizeof(size_t));
    unsigned seed = 1;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t other = (uint32_t)rand_r(&seed) % (i + 1);
        bench.indexes[i] = bench.indexes[other];
        bench.indexes[other] = 2 * i;
    }
    for (size_t i = 0; i < count; i++) {
        bench.in_cache[i] = (uintptr_t)bench.source + (size_t)bench.indexes[i] * BLOCK_BYTES;
        bench.in_host[i] = (uintptr_t)bench.pinned + i * BLOCK_BYTES;
        bench.sizes[i] = BLOCK_BYTES;
    }
}

static void set_up(char **sockets)
{
    uint64_t room = MAX(bench.size, bytes_of_blocks());
    bench.gpu = test_gpu_open(0);
    bench.source =
        test_gpu_allocate(bench.gpu, TEST_MEMORY_DEVICE, MAX(bench.size, 2 * bytes_of_blocks()));
    bench.target = test_gpu_allocate(bench.gpu, TEST_MEMORY_DEVICE, bench.size);
    bench.pinned = test_gpu_allocate(bench.gpu, TEST_MEMORY_PINNED, room);
    choose_blocks();
    must(tensord_connect(TENSORD_OPTIONS(connect, .socket = sockets[0]), &bench.writer, &failure));
    tensord_daemon_info(bench.writer, &bench.home);
    must(tensord_alloc_stage(bench.writer, room, &bench.stage, &failure));
    must(tensord_alloc(bench.writer, bench.size, &bench.lent, &failure));
    for (int i = 0; i < 2; i++) {
        must(tensord_connect(TENSORD_OPTIONS(connect, .socket = sockets[i]), &bench.readers[i],
                             &failure));
        must(tensord_alloc(bench.readers[i], bench.size, &bench.buffers[i], &failure));
    }
}

static void check_bytes(void)
{
    uint64_t *words = (uint64_t *)bench.pinned;
    size_t count = bench.size / sizeof(*words);
    for (int host = 0; host < 2; host++) {
        for (size_t i = 0; i < count; i++)
            words[i] = i + host;
        test_gpu_copy(bench.gpu, bench.source, words, bench.size);
        gpu_to_gpu(host);
        memset(words, 0, bench.size);
        test_gpu_copy(bench.gpu, words, bench.target, bench.size);
        for (size_t i = 0; i < count; i++) {
            if (words[i] != i + host) {
                fprintf(stderr, "bench: word %zu has arrived wrong\n", i);
                exit(1);
            }
        }
    }
}

static void tear_down(void)
{
    tensord_block_free(bench.stage);
    tensord_block_free(bench.lent);
    tensord_close(bench.writer);
    for (int i = 0; i < 2; i++) {
        tensord_block_free(bench.buffers[i]);
        tensord_close(bench.readers[i]);
    }
    test_gpu_close(bench.gpu);
}

int main(int count, char **arguments)
{
    bench.size = (count > 3 ? strtoul(arguments[3], NULL, 10) : 1024) * MIB;
    bench.block_count = count > 4 ? (uint32_t)strtoul(arguments[4], NULL, 10) : 100000;
    if (count < 3 || count > 5 || !bench.size || !bench.block_count) {
        fputs("usage: bench SOCKET OTHER_SOCKET [MIB [BLOCKS]]\n", stderr);
        return 2;
    }
    if (!test_gpu_count()) {
        fputs("bench: there is no GPU\n", stderr);
        return 1;
    }
    set_up(arguments + 1);
    check_bytes();
    char name[128];
    CUDA_MUST(cu.cuDeviceGetName(name, sizeof(name), bench.gpu->device));
    printf("%s; %llu MiB; %u blocks of 4 KiB, beside %s\n", name, bench.size / MIB,
           bench.block_count, cu.cuMemcpyBatchAsync_v2 ? "one batch call" : "a call for each");
    if (test_driver.count)
        puts("This is the test driver: the figures say nothing about a GPU.");
    printf("%-50s %7s %7s %6s %6s\n", "GB/s", "ours", "beside", "ratio", "target");
    uint64_t size = bench.size;
    compare("snapshot / bare pinned copy", snapshot, false, bare_copy, false, size, 0.9);
    compare("copy to the GPU / bare pinned copy", upload, false, bare_copy, true, size, 0.9);
    compare("GPU to GPU, one daemon / its slowest stage", gpu_to_gpu, 0, slowest_stage, 0, size,
            1 / 1.15);
    compare("GPU to GPU, two daemons / its slowest stage", gpu_to_gpu, 1, slowest_stage, 1, size,
            1 / 1.15);
    compare("gathering blocks / plain copies", snapshot, true, plain_batch, false,
            bytes_of_blocks(), 5);
    compare("scattering blocks / plain copies", upload, true, plain_batch, true, bytes_of_blocks(),
            5);
    tear_down();
    return 0;
}
