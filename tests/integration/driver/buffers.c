#include "tests/integration/driver/driver.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define GUARD_SIZE ((size_t)4096)
#define GUARD_SEED 0x6775617264

/* Differs by seed and by place, so that stale and misplaced bytes both show. */
static uint64_t pattern_word(uint64_t seed, uint64_t position)
{
    uint64_t word = (position + 1) * 0x9e3779b97f4a7c15 + seed * 0xd1b54a32d192ed03;
    return word ^ word >> 32;
}

static uint8_t pattern_byte(uint64_t seed, uint64_t offset)
{
    return (uint8_t)(pattern_word(seed, offset / 8) >> offset % 8 * 8);
}

void pattern_fill(uint8_t *data, size_t size, uint64_t seed)
{
    size_t at = 0;
    for (; at + 8 <= size; at += 8) {
        uint64_t word = pattern_word(seed, at / 8);
        memcpy(data + at, &word, 8);
    }
    for (; at < size; at++)
        data[at] = pattern_byte(seed, at);
}

int64_t pattern_difference(const uint8_t *data, size_t size, uint64_t seed, uint64_t origin)
{
    size_t at = 0;
    for (; origin % 8 == 0 && at + 8 <= size; at += 8) {
        uint64_t word;
        memcpy(&word, data + at, 8);
        if (word != pattern_word(seed, (origin + at) / 8))
            break;
    }
    for (; at < size; at++) {
        if (data[at] != pattern_byte(seed, origin + at))
            return (int64_t)at;
    }
    return -1;
}

struct buffer *buffer_field(struct driver *driver, json_t *object)
{
    uint64_t number = number_field(object, "buffer");
    return number ? *handles_at(&driver->buffers, number) : NULL;
}

static tensord_status attach_memfd(tensord_client *client, size_t size, tensord_block **block,
                                   tensord_error **error)
{
    int fd = memfd_create("driver", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0 || ftruncate(fd, (off_t)size) < 0 || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) < 0)
        die("cannot make a memfd");
    tensord_status status = tensord_attach(client, fd, NULL, block, error);
    close(fd);
    return status;
}

json_t *do_alloc(struct driver *driver, json_t *arguments)
{
    size_t size = number_field(arguments, "size"), whole = size + 2 * GUARD_SIZE;
    const char *kind = text_field(arguments, "kind");
    tensord_block *block = NULL;
    tensord_error *error = NULL;
    tensord_status status = TENSORD_OK;
    if (strcmp(kind, "shared") == 0)
        status = tensord_alloc(driver->client, whole, &block, &error);
    else if (strcmp(kind, "memfd") == 0)
        status = attach_memfd(driver->client, whole, &block, &error);
    if (status)
        return outcome(status, error);

    uint8_t *start = block ? tensord_block_data(block) : malloc(whole);
    struct buffer *buffer = malloc(sizeof(*buffer));
    if (!start || !buffer)
        die("out of memory");
    *buffer = (struct buffer){start + GUARD_SIZE, size, block};
    pattern_fill(start, GUARD_SIZE, GUARD_SEED);
    pattern_fill(buffer->data + size, GUARD_SIZE, GUARD_SEED);
    return json_pack("{sssI}", "status", "OK", "buffer", handles_add(&driver->buffers, buffer));
}

/* The bytes that "buffer" or "op", "offset" and "length" name. */
static struct bytes span_of(struct driver *driver, json_t *arguments)
{
    struct buffer *buffer = buffer_field(driver, arguments);
    struct bytes whole;
    if (buffer) {
        whole = (struct bytes){buffer->data, buffer->size};
    } else {
        const struct tensord_result *result =
            tensord_op_result(*handles_at(&driver->ops, number_field(arguments, "op")));
        if (!result || !result->tensor || (result->received && !result->tensor->data))
            die("the operation has no bytes in one piece");
        whole = (struct bytes){result->tensor->data, result->received};
    }
    size_t offset = number_field(arguments, "offset"), length = whole.size - offset;
    if (json_object_get(arguments, "length"))
        length = number_field(arguments, "length");
    if (offset > whole.size || length > whole.size - offset)
        die("past the end");
    return (struct bytes){length ? whole.data + offset : NULL, length};
}

json_t *do_fill(struct driver *driver, json_t *arguments)
{
    struct bytes span = span_of(driver, arguments);
    pattern_fill((uint8_t *)span.data, span.size, number_field(arguments, "seed"));
    return json_object();
}

static bool guards_are_intact(const struct buffer *buffer)
{
    return pattern_difference(buffer->data - GUARD_SIZE, GUARD_SIZE, GUARD_SEED, 0) < 0 &&
           pattern_difference(buffer->data + buffer->size, GUARD_SIZE, GUARD_SEED, 0) < 0;
}

json_t *do_check(struct driver *driver, json_t *arguments)
{
    struct buffer *buffer = buffer_field(driver, arguments);
    struct bytes span = span_of(driver, arguments);
    int64_t difference = pattern_difference(span.data, span.size, number_field(arguments, "seed"),
                                            number_field(arguments, "origin"));
    return json_pack("{sIsb}", "difference", difference, "guards",
                     !buffer || guards_are_intact(buffer));
}

json_t *do_read(struct driver *driver, json_t *arguments)
{
    struct bytes span = span_of(driver, arguments);
    return json_pack("{so}", "data", hex_of(span.data, span.size));
}

/* Of a "memfd" buffer, whose bytes start on a page. */
json_t *do_punch(struct driver *driver, json_t *arguments)
{
    struct bytes span = span_of(driver, arguments);
    if (madvise((void *)span.data, span.size, MADV_REMOVE) < 0)
        die("cannot punch a hole");
    return json_object();
}

void buffer_free(struct buffer *buffer)
{
    if (buffer && !buffer->block)
        free(buffer->data - GUARD_SIZE);
    else if (buffer)
        tensord_block_free(buffer->block);
    free(buffer);
}

json_t *do_free(struct driver *driver, json_t *arguments)
{
    void **slot = handles_at(&driver->buffers, number_field(arguments, "buffer"));
    buffer_free(*slot);
    *slot = NULL;
    return json_object();
}
