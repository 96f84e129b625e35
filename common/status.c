#include "common/status.h"

#include <stdlib.h>
#include <strings.h>

#define NAMED(name) [STATUS_##name] = #name

static const char *const names[STATUS_COUNT] = {
    NAMED(OK),
    NAMED(CANCELLED),
    NAMED(UNKNOWN),
    NAMED(INVALID_ARGUMENT),
    NAMED(DEADLINE_EXCEEDED),
    NAMED(NOT_FOUND),
    NAMED(ALREADY_EXISTS),
    NAMED(PERMISSION_DENIED),
    NAMED(RESOURCE_EXHAUSTED),
    NAMED(FAILED_PRECONDITION),
    NAMED(ABORTED),
    NAMED(OUT_OF_RANGE),
    NAMED(UNIMPLEMENTED),
    NAMED(INTERNAL),
    NAMED(UNAVAILABLE),
    NAMED(DATA_LOSS),
    NAMED(UNAUTHENTICATED),
};

const char *status_name(enum status status)
{
    return names[(unsigned)status < STATUS_COUNT ? status : STATUS_UNKNOWN];
}

bool status_parse(const char *text, enum status *status)
{
    char *end;
    long number = strtol(text, &end, 10);
    bool is_number = end != text && *end == '\0';
    for (int code = 0; code < STATUS_COUNT; code++) {
        if (is_number ? number == code : strcasecmp(text, names[code]) == 0) {
            *status = (enum status)code;
            return true;
        }
    }
    return false;
}

enum status status_of_failure(int64_t code)
{
    return code > STATUS_OK && code < STATUS_COUNT ? (enum status)code : STATUS_UNKNOWN;
}
