#include "common/error.h"

#include "common/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

__attribute__((format(printf, 3, 0))) static void compose(struct error *error, const char *cause,
                                                          const char *format, va_list arguments)
{
    /* Arguments may point into the message. */
    char usual[ERROR_MESSAGE_SIZE];
    char *large = NULL;
    va_list again;
    va_copy(again, arguments);
    int printed = vsnprintf(usual, sizeof(usual), format, arguments);
    size_t size = (size_t)MAX(printed, 0);
    size_t whole = size + (cause ? strlen(": ") + strlen(cause) : 0);
    if (whole >= sizeof(usual) && (large = malloc(whole + 1)))
        vsnprintf(large, whole + 1, format, again);
    va_end(again);
    char *text = large ? large : usual;
    size_t room = large ? whole + 1 : sizeof(usual);
    if (cause && size < room)
        snprintf(text + size, room - size, ": %s", cause);
    struct bytes kept = text_shorten((struct bytes){(uint8_t *)text, MIN(whole, room - 1)},
                                     ERROR_MESSAGE_SIZE - 1, error->message);
    memmove(error->message, kept.data, kept.size);
    error->message[kept.size] = '\0';
    free(large);
}

static enum status status_of_errno(int errno_value)
{
    switch (errno_value) {
    case ENOENT:
        return STATUS_NOT_FOUND;
    case EEXIST:
    case EADDRINUSE:
        return STATUS_ALREADY_EXISTS;
    case EACCES:
    case EPERM:
    case EROFS:
        return STATUS_PERMISSION_DENIED;
    case ENOMEM:
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
    case EMFILE:
    case ENFILE:
    case ENOBUFS:
        return STATUS_RESOURCE_EXHAUSTED;
    case EINVAL:
    case EISDIR:
    case ENOTDIR:
    case ENAMETOOLONG:
    case EBADF:
        return STATUS_INVALID_ARGUMENT;
    default:
        return STATUS_UNAVAILABLE;
    }
}

bool error_set(struct error *error, enum status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    compose(error, NULL, format, arguments);
    va_end(arguments);
    error->status = status;
    return false;
}

bool error_set_errno(struct error *error, int errno_value, const char *format, ...)
{
    char words[128];
    va_list arguments;
    va_start(arguments, format);
    compose(error, strerror_r(errno_value, words, sizeof(words)), format, arguments);
    va_end(arguments);
    error->status = status_of_errno(errno_value);
    return false;
}

bool error_prefix(struct error *error, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    compose(error, error->message, format, arguments);
    va_end(arguments);
    return false;
}

bool error_no_memory(struct error *error)
{
    return error_set(error, STATUS_RESOURCE_EXHAUSTED, "out of memory");
}
