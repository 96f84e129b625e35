/* gRPC's status codes, which TensorFlow shares. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum status {
    STATUS_OK,
    STATUS_CANCELLED,
    STATUS_UNKNOWN,
    STATUS_INVALID_ARGUMENT,
    STATUS_DEADLINE_EXCEEDED,
    STATUS_NOT_FOUND,
    STATUS_ALREADY_EXISTS,
    STATUS_PERMISSION_DENIED,
    STATUS_RESOURCE_EXHAUSTED,
    STATUS_FAILED_PRECONDITION,
    STATUS_ABORTED,
    STATUS_OUT_OF_RANGE,
    STATUS_UNIMPLEMENTED,
    STATUS_INTERNAL,
    STATUS_UNAVAILABLE,
    STATUS_DATA_LOSS,
    STATUS_UNAUTHENTICATED,
    STATUS_COUNT,
};

/* "NOT_FOUND". A number that is no status reads "UNKNOWN". */
const char *status_name(enum status status);

/* Takes a name in any letter case, or a number. */
bool status_parse(const char *text, enum status *status);

/* The status for a number from outside that claims to be a failure: never STATUS_OK. */
enum status status_of_failure(int64_t code);
