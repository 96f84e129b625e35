/* How a call fails: it returns false or NULL and fills one of these. */
#pragma once

#include "common/status.h"
#include "common/util.h"

#define ERROR_MESSAGE_SIZE 1536

struct error {
    enum status status;
    char message[ERROR_MESSAGE_SIZE]; /* loses its middle when too long */
};

/* All of these return false, so that a check can end in `return error_set(...)`. */
PRINTF_LIKE(3) bool error_set(struct error *error, enum status status, const char *format, ...);

/* Appends ": " and errno's text, and picks the status that fits errno. */
PRINTF_LIKE(3) bool error_set_errno(struct error *error, int errno_value, const char *format, ...);

/* Puts the caller's context and ": " before the message. */
PRINTF_LIKE(2) bool error_prefix(struct error *error, const char *format, ...);

bool error_no_memory(struct error *error);
