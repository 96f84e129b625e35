#include "client/cli/command.h"

#include "common/units.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

const struct flag json_flag = {"json", NULL, "print JSON", 0};
const struct flag socket_flag = {"socket", "PATH", "the daemon's socket; or set TENSORD_SOCKET", 0};

const char *flag_value(const struct invocation *call, const struct flag *flag)
{
    for (size_t i = call->given_count; i-- > 0;)
        if (call->given[i].flag == flag)
            return call->given[i].value;
    return NULL;
}

const char *flag_next_value(const struct invocation *call, const struct flag *flag,
                            size_t *position)
{
    while (*position < call->given_count) {
        const struct given_flag *given = &call->given[(*position)++];
        if (given->flag == flag)
            return given->value;
    }
    return NULL;
}

enum exit_code usage_error(struct error *error, const char *format, ...)
{
    char text[ERROR_MESSAGE_SIZE + 8];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    error_set(error, STATUS_INVALID_ARGUMENT, "%s", text);
    return EXIT_USAGE;
}

bool parse_integer(const char *text, const char *what, int64_t least, int64_t most, int64_t *value,
                   struct error *error)
{
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    if (end == text || end[strspn(end, " \t\r\n")] != '\0')
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s needs a whole number, not \"%.100s\"",
                         what, text);
    if (errno || *value < least || *value > most)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "%s must be from %" PRId64 " to %" PRId64 ", not %.100s", what, least,
                         most, text);
    return true;
}

bool flag_integer(const struct invocation *call, const struct flag *flag, int64_t least,
                  int64_t most, int64_t *value, struct error *error)
{
    const char *text = flag_value(call, flag);
    char what[32];
    snprintf(what, sizeof(what), "--%s", flag->name);
    return !text || parse_integer(text, what, least, most, value, error);
}

bool flag_duration(const struct invocation *call, const struct flag *flag, int64_t *value,
                   struct error *error)
{
    const char *text = flag_value(call, flag);
    if (!text)
        return true;
    if (!units_parse_duration(text, value, error))
        return error_prefix(error, "--%s", flag->name);
    return *value > 0 ||
           error_set(error, STATUS_INVALID_ARGUMENT, "--%s must be above 0", flag->name);
}

bool flags_exclude(const struct invocation *call, const struct flag *one, const struct flag *other,
                   struct error *error)
{
    return !flag_is_set(call, one) || !flag_is_set(call, other) ||
           error_set(error, STATUS_INVALID_ARGUMENT, "--%s cannot be used with --%s", one->name,
                     other->name);
}

bool flag_needs(const struct invocation *call, const struct flag *dependent,
                const struct flag *needed, struct error *error)
{
    return !flag_is_set(call, dependent) || flag_is_set(call, needed) ||
           error_set(error, STATUS_INVALID_ARGUMENT, "--%s needs --%s", dependent->name,
                     needed->name);
}

bool flag_excludes_all(const struct invocation *call, const struct flag *flag,
                       const struct flag *const *others, struct error *error)
{
    for (; *others; others++)
        if (!flags_exclude(call, flag, *others, error))
            return false;
    return true;
}

static const char *trim(char *word)
{
    while (isspace((unsigned char)*word))
        word++;
    for (size_t size = strlen(word); size > 0 && isspace((unsigned char)word[size - 1]); size--)
        word[size - 1] = '\0';
    return word;
}

bool word_list_split(struct word_list *list, const char *text, struct error *error)
{
    list->storage = strdup(text);
    list->words = calloc(strlen(text) + 1, sizeof(*list->words));
    if (!list->storage || !list->words)
        return error_no_memory(error);
    for (char *rest = list->storage; rest;)
        list->words[list->count++] = trim(strsep(&rest, ","));
    return true;
}

void word_list_release(struct word_list *list)
{
    free(list->words);
    free(list->storage);
}
