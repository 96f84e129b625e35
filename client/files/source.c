#include "client/files/source.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>

#define READ_STEP (8 * MIB)

/* fread, which a signal's handler does not end unless the caller then asks to stop. */
static size_t read_stream(struct source *source, uint8_t *into, size_t size)
{
    size_t done = fread(into, 1, size, source->stream);
    while (ferror(source->stream) && errno == EINTR && !meter_is_stopped(source->meter)) {
        clearerr(source->stream);
        done += fread(into + done, 1, size - done, source->stream);
    }
    return done;
}

/* Fails if reading has ended for any reason but the end of the file. */
static bool check_stream(struct source *source, struct error *error)
{
    int cause = errno;
    return meter_check(source->meter, error) &&
           (!ferror(source->stream) || error_set_errno(error, cause, "cannot read it"));
}

bool source_open(struct source *source, const char *path, struct meter *meter, struct error *error)
{
    *source = (struct source){0};
    FILE *stream = strcmp(path, "-") == 0 ? stdin : fopen(path, "rbe");
    while (!stream && errno == EINTR && !meter_is_stopped(meter)) /* a FIFO waits for its writer */
        stream = fopen(path, "rbe");
    int cause = errno;
    if (!stream)
        return meter_check(meter, error) && error_set_errno(error, cause, "cannot open it");
    return source_adopt(source, stream, meter, error);
}

bool source_adopt(struct source *source, FILE *stream, struct meter *meter, struct error *error)
{
    *source = (struct source){.stream = stream, .meter = meter};
    struct stat status;
    off_t start = ftello(stream);
    /* Files under /proc and /sys claim to be empty. */
    if (start >= 0 && fstat(fileno(stream), &status) == 0 && S_ISREG(status.st_mode) &&
        status.st_size > start) {
        source->has_size = true;
        source->size = (uint64_t)(status.st_size - start);
    }
    source->first_size = read_stream(source, source->first, sizeof(source->first));
    return check_stream(source, error);
}

void source_close(struct source *source)
{
    if (source->stream && source->stream != stdin)
        fclose(source->stream);
    source->stream = NULL;
}

uint64_t source_read_some(struct source *source, uint8_t *into, uint64_t size)
{
    uint64_t done = 0;
    while (done < size && !meter_is_stopped(source->meter)) {
        size_t count = MIN(size - done, READ_STEP);
        if (source->position < source->first_size) {
            count = MIN(count, source->first_size - source->position);
            memcpy(into + done, source->first + source->position, count);
        } else if (feof(source->stream) || ferror(source->stream)) {
            break;
        } else {
            count = read_stream(source, into + done, count);
        }
        done += count;
        source->position += count;
        meter_advance(source->meter, count);
    }
    return done;
}

bool source_has_more(struct source *source)
{
    uint8_t next;
    return !meter_is_stopped(source->meter) &&
           (source->position < source->first_size ||
            (read_stream(source, &next, 1) == 1 && ungetc(next, source->stream) != EOF));
}

static bool truncated(uint64_t size, uint64_t needed, struct error *error)
{
    return error_set(error, STATUS_INVALID_ARGUMENT,
                     "it is truncated: it has %" PRIu64 " bytes and needs %" PRIu64, size, needed);
}

bool source_read(struct source *source, void *into, uint64_t size, struct error *error)
{
    uint64_t needed = source->position + size;
    return source_read_some(source, into, size) == size ||
           (check_stream(source, error) && truncated(source->position, needed, error));
}

uint8_t *source_read_rest(struct source *source, size_t limit, size_t *size, struct error *error)
{
    uint8_t *data = NULL;
    size_t capacity = 0;
    bool is_too_large = source->has_size && source->size - source->position > limit;
    for (*size = 0; *size == capacity && !is_too_large; is_too_large = *size > limit) {
        capacity = MIN(MAX(2 * capacity, 64 * KIB), limit + 1);
        uint8_t *larger = realloc(data, capacity);
        if (!larger) {
            free(data);
            error_no_memory(error);
            return NULL;
        }
        data = larger;
        *size += source_read_some(source, data + *size, capacity - *size);
    }

    if (is_too_large) {
        error_set(error, STATUS_INVALID_ARGUMENT, "it is larger than the limit of %zu bytes",
                  limit);
    } else if (check_stream(source, error)) {
        data[*size] = '\0';
        return data;
    }
    free(data);
    return NULL;
}

bool source_expect(const struct source *source, uint64_t size, struct error *error)
{
    uint64_t needed = source->position + size;
    if (!source->has_size || source->size == needed)
        return true;
    if (source->size < needed)
        return truncated(source->size, needed, error);
    return error_set(error, STATUS_INVALID_ARGUMENT,
                     "it has trailing bytes: its data ends after %" PRIu64 " of %" PRIu64, needed,
                     source->size);
}

bool source_expect_end(struct source *source, struct error *error)
{
    uint8_t extra;
    if (source_read_some(source, &extra, 1))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "it has trailing bytes: its data ends after %" PRIu64,
                         source->position - 1);
    return check_stream(source, error);
}
