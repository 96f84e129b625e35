/* What every public function does at its edges: read options, and hand over an error. */
#pragma once

#include "client/lib/tensord.h"
#include "common/error.h"
#include "common/tensor.h"

#include <protobuf-c/protobuf-c.h>

/* Never NULL: without memory, each gives a constant error that says so. */
tensord_error *api_error_new(enum status status, struct bytes message, struct bytes report,
                             struct bytes json);
tensord_error *api_error_of(const struct error *error);
tensord_error *api_error_copy(const tensord_error *error);

/* The other way round: takes the status and the message of `cause`, and returns false. */
bool api_error_unwrap(const tensord_error *cause, struct error *error);

/* `error`, with the report of its cause. */
tensord_error *api_error_reword(const tensord_error *cause, const struct error *error);

/* Gives `error` to a caller who wants it, and returns its status. */
tensord_status api_fail(const struct error *error, tensord_error **error_out);

/* Copies options of an older or newer size into ours. NULL reads as all defaults. */
bool api_read_options(void *ours, size_t size, const void *theirs, struct error *error);

/* For the protocol, where 0 is the daemon's default. */
static inline uint64_t api_duration(int64_t nanoseconds)
{
    return nanoseconds < 0 ? 1 : (uint64_t)MIN(nanoseconds, DURATION_MAX);
}

/* A failure's message and origin, shortened to what the daemon keeps. Either may be NULL. */
struct failure_text {
    ProtobufCBinaryData message;
    ProtobufCBinaryData origin;
    void *origin_room;
    uint8_t room[TENSOR_FAILURE_MESSAGE_MAX];
};
void failure_text_init(struct failure_text *text, const char *message, const char *origin);
void failure_text_release(struct failure_text *text);

/* Grows *array, of *capacity items, to hold at least `needed`. */
bool array_reserve(void *array, size_t *capacity, size_t needed, size_t item_size,
                   struct error *error);

/* Different for each call, process and host. It is no secret. */
uint64_t random_number(void);
