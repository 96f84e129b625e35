#include "client/lib/op/reference.h"

#include "client/lib/base/api.h"
#include "common/percent.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define SCHEME "tensord://"
#define NUMBERS_SIZE 96
#define WHITE_SPACE " \t\r\n"

char *reference_format(const struct op_key *key)
{
    size_t size = strlen(key->peer) + strlen(key->space) + strlen(key->name);
    char *text = malloc(sizeof(SCHEME) + 3 * size + 2 + NUMBERS_SIZE);
    if (!text)
        return NULL;
    char *end = percent_encode(stpcpy(text, SCHEME), key->peer, "");
    end = percent_encode(stpcpy(end, "/"), key->space, "");
    end = percent_encode(stpcpy(end, "/"), key->name, "/");
    snprintf(end, NUMBERS_SIZE, "?step=%" PRId64 "&id=%" PRIx64 ".%" PRIx64, key->step, key->boot,
             key->publication);
    return text;
}

static bool skip(const char **at, const char *expected)
{
    size_t size = strlen(expected);
    if (strncmp(*at, expected, size) != 0)
        return false;
    *at += size;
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
    if (skip(&at, SCHEME) &&
        percent_decode(&at, '/', reference->address, sizeof(reference->address)) &&
        percent_decode(&at, '/', reference->space, sizeof(reference->space)) &&
        percent_decode(&at, '?', reference->name, sizeof(reference->name)) && skip(&at, "step=") &&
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
