#include "client/lib/op/reference.h"

#include "client/lib/base/api.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define SCHEME "tensord://"
#define NUMBERS_SIZE 96
#define WHITE_SPACE " \t\r\n"

static const char hex_digits[] = "0123456789ABCDEF";

static bool is_plain(uint8_t byte, const char *also)
{
    return (byte >= '0' && byte <= '9') || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z') ||
           strchr("-._~:[]", byte) || strchr(also, byte);
}

static char *escape(char *end, const char *text, const char *also_plain)
{
    for (const uint8_t *at = (const uint8_t *)text; *at; at++) {
        if (is_plain(*at, also_plain)) {
            *end++ = (char)*at;
        } else {
            *end++ = '%';
            *end++ = hex_digits[*at >> 4];
            *end++ = hex_digits[*at & 15];
        }
    }
    return end;
}

char *reference_format(const struct op_key *key)
{
    size_t size = strlen(key->peer) + strlen(key->space) + strlen(key->name);
    char *text = malloc(sizeof(SCHEME) + 3 * size + 2 + NUMBERS_SIZE);
    if (!text)
        return NULL;
    char *end = escape(stpcpy(text, SCHEME), key->peer, "");
    end = escape(stpcpy(end, "/"), key->space, "");
    end = escape(stpcpy(end, "/"), key->name, "/");
    snprintf(end, NUMBERS_SIZE, "?step=%" PRId64 "&id=%" PRIx64 ".%" PRIx64, key->step, key->boot,
             key->publication);
    return text;
}

static int hex_value(char digit)
{
    const char *found = digit ? strchr(hex_digits, digit >= 'a' ? digit - 'a' + 'A' : digit) : NULL;
    return found ? (int)(found - hex_digits) : -1;
}

static bool skip(const char **at, const char *expected)
{
    size_t size = strlen(expected);
    if (strncmp(*at, expected, size) != 0)
        return false;
    *at += size;
    return true;
}

/* Reads up to `stop`, and passes it. */
static bool unescape(const char **at, char stop, char *text, size_t capacity)
{
    size_t size = 0;
    for (; **at != stop; (*at)++) {
        int byte = (uint8_t)(*at)[0];
        if (byte == '%') {
            int high = hex_value((*at)[1]);
            int low = high < 0 ? -1 : hex_value((*at)[2]);
            byte = low < 0 ? 0 : high * 16 + low;
            *at += byte ? 2 : 0;
        }
        if (!byte || size + 1 == capacity)
            return false;
        text[size++] = (char)byte;
    }
    (*at)++;
    text[size] = '\0';
    return true;
}

static bool read_hex(const char **at, uint64_t *value)
{
    size_t digits = 0;
    for (*value = 0; hex_value(**at) >= 0; (*at)++, digits++)
        *value = *value << 4 | (uint64_t)hex_value(**at);
    return digits && digits <= 2 * sizeof(*value);
}

static bool read_step(const char **at, int64_t *step)
{
    char *end;
    errno = 0;
    *step = strtoll(*at, &end, 10);
    bool ok = !errno && end != *at;
    *at = end;
    return ok;
}

bool reference_parse(const char *text, struct tensord_reference *reference, struct error *error)
{
    text = text ? text : "";
    const char *at = text + strspn(text, WHITE_SPACE);
    if (skip(&at, SCHEME) && unescape(&at, '/', reference->address, sizeof(reference->address)) &&
        unescape(&at, '/', reference->space, sizeof(reference->space)) &&
        unescape(&at, '?', reference->name, sizeof(reference->name)) && skip(&at, "step=") &&
        read_step(&at, &reference->step) && skip(&at, "&id=") && read_hex(&at, &reference->boot) &&
        skip(&at, ".") && read_hex(&at, &reference->publication) && reference->publication &&
        !at[strspn(at, WHITE_SPACE)])
        return true;
    return error_set(error, STATUS_INVALID_ARGUMENT,
                     "this is not a reference, which reads " SCHEME
                     "ADDRESS/NAMESPACE/NAME?step=N&id=ID: \"%.200s\"",
                     text);
}

tensord_status tensord_reference_parse(const char *text, struct tensord_reference *reference,
                                       tensord_error **error_out)
{
    struct error error;
    return reference_parse(text, reference, &error) ? TENSORD_OK : api_fail(&error, error_out);
}
