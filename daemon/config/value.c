/* Each type of key, from text and back. */
#include "daemon/config/keys.h"

#include "common/address.h"
#include "common/units.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <strings.h>

#define LIST_SEPARATORS ", \t"

static void *field_of(const struct key *key, const struct settings *settings)
{
    return (char *)settings + key->offset;
}

static char **string_of(const struct key *key, const struct settings *settings)
{
    return field_of(key, settings);
}

static bool is_string(const struct key *key)
{
    return key->type == KEY_TEXT || key->type == KEY_PATH || key->type == KEY_ADDRESS;
}

static bool takes_auto(const struct key *key)
{
    return key->type != KEY_CHOICE && strcmp(key->initial, KEY_AUTO) == 0;
}

static int64_t auto_number(const struct key *key)
{
    return key->type == KEY_SIZE ? 0 : SETTING_AUTO;
}

static int find_word(const char *const *words, const char *text)
{
    for (int i = 0; words[i]; i++)
        if (strcasecmp(words[i], text) == 0)
            return i;
    return -1;
}

/* Quotes what would otherwise be trimmed, split, or taken for a comment. */
void value_print(FILE *stream, const char *text)
{
    const char *quote = !text[strcspn(text, LIST_SEPARATORS "#;'\"")] ? ""
                        : strchr(text, '"')                           ? "'"
                                                                      : "\"";
    fprintf(stream, "%s%s%s", quote, text, quote);
}

bool string_list_parse(const char *text, struct string_list *list, struct error *error)
{
    list->items = calloc(strlen(text) / 2 + 1, sizeof(*list->items));
    if (!list->items)
        return error_no_memory(error);
    const char *closing = NULL;
    while (*(text += strspn(text, LIST_SEPARATORS))) {
        if (text == closing) {
            closing = NULL;
            text++;
        } else if (!closing && strchr("\"'", *text) && (closing = strchr(text + 1, *text))) {
            text++;
        } else {
            size_t size = strcspn(text, closing ? "," : LIST_SEPARATORS);
            size = closing ? MIN(size, (size_t)(closing - text)) : size;
            if (!(list->items[list->count++] = strndup(text, size)))
                return error_no_memory(error);
            text += size;
        }
    }
    return true;
}

bool string_list_add(struct string_list *list, struct error *error, const char *format, ...)
{
    char **items = reallocarray(list->items, list->count + 1, sizeof(*items));
    if (!items)
        return error_no_memory(error);
    list->items = items;
    va_list arguments;
    va_start(arguments, format);
    bool is_added = vasprintf(&items[list->count], format, arguments) >= 0;
    va_end(arguments);
    list->count += is_added;
    return is_added || error_no_memory(error);
}

void string_list_print(FILE *stream, const struct string_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        fputs(i ? ", " : "", stream);
        value_print(stream, list->items[i]);
    }
}

void string_list_clear(struct string_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
    *list = (struct string_list){0};
}

static bool parse_flag(const char *text, bool *flag, struct error *error)
{
    static const char *const words[] = {"no", "yes", "false", "true",     "off",     "on", "0",
                                        "1",  "n",   "y",     "disabled", "enabled", NULL};
    int index = find_word(words, text);
    *flag = index % 2 == 1;
    return index >= 0 ||
           error_set(error, STATUS_INVALID_ARGUMENT, "\"%.100s\" is not yes or no", text);
}

static bool parse_choice(const struct key *key, const char *text, unsigned *choice,
                         struct error *error)
{
    /* Choices that include yes and no take every spelling of a flag. */
    bool flag;
    int index = find_word(key->choices, text);
    if (index < 0 && parse_flag(text, &flag, error))
        index = find_word(key->choices, flag ? "yes" : "no");
    if (index >= 0) {
        *choice = (unsigned)index;
        return true;
    }
    char words[128];
    char *end = words;
    for (size_t i = 0; key->choices[i]; i++)
        end = stpcpy(stpcpy(end, i == 0                ? ""
                                 : key->choices[i + 1] ? ", "
                                                       : " or "),
                     key->choices[i]);
    return error_set(error, STATUS_INVALID_ARGUMENT, "\"%.100s\" is not %s", text, words);
}

static bool parse_mode(const char *text, int64_t *mode, struct error *error)
{
    char *end;
    *mode = strtol(text + (strncasecmp(text, "0o", 2) == 0 ? 2 : 0), &end, 8);
    if (*end || *mode < 0600 || *mode > 0777)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "\"%.100s\" is not an octal mode from 0600 to 0777", text);
    return true;
}

static struct short_text format_number(const struct key *key, int64_t value)
{
    if (key->type == KEY_SIZE)
        return units_format_size((uint64_t)value);
    if (key->type == KEY_DURATION)
        return units_format_duration(value);
    struct short_text result;
    if (key->type == KEY_MODE)
        snprintf(result.text, sizeof(result.text), "%04o", (unsigned)value);
    else
        snprintf(result.text, sizeof(result.text), "%" PRId64, value);
    return result;
}

static bool parse_number(const struct key *key, const char *text, int64_t *value,
                         struct error *error)
{
    bool ok = key->type == KEY_COUNT      ? units_parse_count(text, value, error)
              : key->type == KEY_DURATION ? units_parse_duration(text, value, error)
              : key->type == KEY_MODE     ? parse_mode(text, value, error)
                                          : units_parse_size(text, (uint64_t *)value, error);
    if (!ok)
        return false;
    if (key->type == KEY_MTU && (*value < key->min || *value > key->max || !powerof2(*value)))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "\"%.100s\" is not 256, 512, 1024, 2048 or 4096", text);
    if (*value < key->min)
        return error_set(error, STATUS_INVALID_ARGUMENT, "\"%.100s\" is below the minimum, %s",
                         text, format_number(key, key->min).text);
    if (key->max && *value > key->max)
        return error_set(error, STATUS_INVALID_ARGUMENT, "\"%.100s\" is above the maximum, %s",
                         text, format_number(key, key->max).text);
    return true;
}

static bool parse_string(const struct key *key, const char *text, char **string,
                         struct error *error)
{
    static const char *const absent[] = {"", "none", "no", "off", "false", NULL};
    if (!*key->initial && find_word(absent, text) >= 0)
        return true;
    struct address address;
    if (key->type == KEY_ADDRESS && !address_parse(bytes_of_string(text), 0, &address, error))
        return false;
    if (key->type == KEY_TEXT &&
        (strlen(text) > NAME_SIZE_MAX || !utf8_is_valid(bytes_of_string(text))))
        return error_set(error, STATUS_INVALID_ARGUMENT, "it must be at most %d bytes of UTF-8",
                         NAME_SIZE_MAX);
    *string = strdup(text);
    return *string || error_no_memory(error);
}

bool key_parse(const struct key *key, const char *text, struct settings *settings,
               struct error *error)
{
    void *field = field_of(key, settings);
    if (!*text && *key->initial)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the value is missing; the default is %s",
                         key->initial);
    if (takes_auto(key) && strcasecmp(text, KEY_AUTO) == 0) {
        if (!is_string(key))
            *(int64_t *)field = auto_number(key);
        return true;
    }
    if (is_string(key))
        return parse_string(key, text, field, error);
    switch (key->type) {
    case KEY_LIST:
        return string_list_parse(text, field, error);
    case KEY_FLAG:
        return parse_flag(text, field, error);
    case KEY_CHOICE:
        return parse_choice(key, text, field, error);
    default:
        return parse_number(key, text, field, error);
    }
}

void key_print(FILE *stream, const struct key *key, const struct settings *settings)
{
    const void *field = field_of(key, settings);
    if (is_string(key))
        value_print(stream, *(char *const *)field ? *(char *const *)field : key->initial);
    else if (key->type == KEY_LIST)
        string_list_print(stream, field);
    else if (key->type == KEY_FLAG)
        fputs(*(const bool *)field ? "yes" : "no", stream);
    else if (key->type == KEY_CHOICE)
        fputs(key->choices[*(const unsigned *)field], stream);
    else if (takes_auto(key) && *(const int64_t *)field == auto_number(key))
        fputs(KEY_AUTO, stream);
    else
        fputs(format_number(key, *(const int64_t *)field).text, stream);
}

static size_t size_of(const struct key *key)
{
    return is_string(key)            ? sizeof(char *)
           : key->type == KEY_LIST   ? sizeof(struct string_list)
           : key->type == KEY_FLAG   ? sizeof(bool)
           : key->type == KEY_CHOICE ? sizeof(unsigned)
                                     : sizeof(int64_t);
}

bool key_is_equal(const struct key *key, const struct settings *a, const struct settings *b)
{
    if (is_string(key))
        return bytes_equal(bytes_of_string(*string_of(key, a)),
                           bytes_of_string(*string_of(key, b)));
    if (key->type != KEY_LIST)
        return memcmp(field_of(key, a), field_of(key, b), size_of(key)) == 0;
    const struct string_list *first = field_of(key, a), *second = field_of(key, b);
    bool is_equal = first->count == second->count;
    for (size_t i = 0; is_equal && i < first->count; i++)
        is_equal = strcmp(first->items[i], second->items[i]) == 0;
    return is_equal;
}

static bool copy_list(struct string_list *to, const struct string_list *from)
{
    to->items = calloc(from->count + 1, sizeof(*to->items));
    while (to->items && to->count < from->count &&
           (to->items[to->count] = strdup(from->items[to->count])))
        to->count++;
    return to->count == from->count;
}

bool key_copy(const struct key *key, struct settings *to, const struct settings *from)
{
    key_clear(key, to);
    if (key->type == KEY_LIST)
        return copy_list(field_of(key, to), field_of(key, from));
    if (!is_string(key))
        return memcpy(field_of(key, to), field_of(key, from), size_of(key));
    const char *text = *string_of(key, from);
    return !text || (*string_of(key, to) = strdup(text));
}

void key_clear(const struct key *key, struct settings *settings)
{
    if (key->type == KEY_LIST)
        string_list_clear(field_of(key, settings));
    else if (is_string(key))
        free(*string_of(key, settings));
    memset(field_of(key, settings), 0, size_of(key));
}
