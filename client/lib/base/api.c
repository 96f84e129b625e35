#include "client/lib/base/api.h"

#include "common/dtype.h"
#include "common/proto_convert.h"
#include "common/tensor.h"
#include "common/text.h"

#include <stdlib.h>
#include <sys/random.h>

#define OPTIONS_SIZE_MAX 4096

static_assert((int)TENSORD_UNAUTHENTICATED == (int)STATUS_UNAUTHENTICATED, "one set of codes");

struct tensord_error {
    tensord_status status;
    char *message;
    char *report;
    char *json;
};

static const tensord_error no_memory = {TENSORD_RESOURCE_EXHAUSTED, "out of memory", "", ""};

tensord_error *api_error_new(enum status status, struct bytes message, struct bytes report,
                             struct bytes json)
{
    tensord_error *error = malloc(sizeof(*error));
    if (!error)
        return (tensord_error *)&no_memory;
    *error = (tensord_error){(tensord_status)status, utf8_repair(message, NULL),
                             utf8_repair(report, NULL), utf8_repair(json, NULL)};
    if (error->message && error->report && error->json)
        return error;
    tensord_error_free(error);
    return (tensord_error *)&no_memory;
}

tensord_error *api_error_of(const struct error *error)
{
    return api_error_new(error->status, bytes_of_string(error->message), bytes_of_string(""),
                         bytes_of_string(""));
}

tensord_error *api_error_copy(const tensord_error *error)
{
    return api_error_new((enum status)error->status, bytes_of_string(error->message),
                         bytes_of_string(error->report), bytes_of_string(error->json));
}

bool api_error_unwrap(const tensord_error *cause, struct error *error)
{
    return error_set(error, (enum status)tensord_error_status(cause), "%s",
                     tensord_error_message(cause));
}

tensord_error *api_error_reword(const tensord_error *cause, const struct error *error)
{
    return api_error_new(error->status, bytes_of_string(error->message),
                         bytes_of_string(cause->report), bytes_of_string(cause->json));
}

tensord_status api_fail(const struct error *error, tensord_error **error_out)
{
    if (error_out)
        *error_out = api_error_of(error);
    return (tensord_status)error->status;
}

bool api_read_options(void *ours, size_t size, const void *theirs, struct error *error)
{
    size_t given = 0;
    if (theirs) {
        memcpy(&given, theirs, sizeof(given));
        if (given < sizeof(given) || given > OPTIONS_SIZE_MAX)
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "the options' size is %zu: set it to the struct's sizeof", given);
        memcpy(ours, theirs, MIN(given, size));
    }
    if (given < size)
        memset((uint8_t *)ours + given, 0, size - given);
    for (size_t i = size; i < given; i++)
        if (((const uint8_t *)theirs)[i])
            return error_set(error, STATUS_UNIMPLEMENTED,
                             "an option is set that libtensord %s does not have", TENSORD_VERSION);
    return true;
}

void failure_text_init(struct failure_text *text, const char *message, const char *origin)
{
    struct bytes lines = bytes_of_string(origin);
    text->origin_room =
        lines.size > TENSOR_FAILURE_ORIGIN_MAX ? malloc(TENSOR_FAILURE_ORIGIN_MAX) : NULL;
    text->message =
        bytes_to_proto(text_shorten(bytes_of_string(message), sizeof(text->room), text->room));
    text->origin = bytes_to_proto(
        text->origin_room ? text_shorten(lines, TENSOR_FAILURE_ORIGIN_MAX, text->origin_room)
                          : utf8_cut(lines, TENSOR_FAILURE_ORIGIN_MAX));
}

void failure_text_release(struct failure_text *text)
{
    free(text->origin_room);
}

bool array_reserve(void *array, size_t *capacity, size_t needed, size_t item_size,
                   struct error *error)
{
    if (needed <= *capacity)
        return true;
    void *items;
    memcpy(&items, array, sizeof(items));
    size_t larger = MAX(needed, *capacity * 2);
    items = reallocarray(items, larger, item_size);
    if (!items)
        return error_no_memory(error);
    memcpy(array, &items, sizeof(items));
    *capacity = larger;
    return true;
}

tensord_status tensord_error_status(const tensord_error *error)
{
    return error ? error->status : TENSORD_OK;
}

const char *tensord_error_message(const tensord_error *error)
{
    return error ? error->message : "";
}

const char *tensord_error_report(const tensord_error *error)
{
    return error ? error->report : "";
}

const char *tensord_error_json(const tensord_error *error)
{
    return error ? error->json : "";
}

tensord_error *tensord_error_new(tensord_status status, const char *message)
{
    return api_error_new((enum status)status, bytes_of_string(message), bytes_of_string(""),
                         bytes_of_string(""));
}

void tensord_error_free(tensord_error *error)
{
    if (!error || error == &no_memory)
        return;
    free(error->message);
    free(error->report);
    free(error->json);
    free(error);
}

const char *tensord_version(void)
{
    return TENSORD_VERSION;
}

const char *tensord_status_name(tensord_status status)
{
    return status_name((enum status)status);
}

const char *tensord_dtype_name(uint32_t dtype)
{
    const struct dtype *type = dtype_by_id(dtype);
    return type ? type->name : NULL;
}

uint32_t tensord_dtype_by_name(const char *name)
{
    const struct dtype *type = name ? dtype_by_name(name) : NULL;
    return type ? type->id : DTYPE_NONE;
}

unsigned tensord_dtype_bits(uint32_t dtype)
{
    const struct dtype *type = dtype_by_id(dtype);
    return type ? type->bits : 0;
}

uint64_t random_number(void)
{
    uint64_t number;
    if (getrandom(&number, sizeof(number), GRND_NONBLOCK) != sizeof(number))
        number = (uint64_t)monotonic_now() ^ (uintptr_t)&number;
    return number;
}
