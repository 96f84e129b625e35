#include "common/json.h"

#include "common/text.h"

#include <stdlib.h>

json_t *json_of_bytes(struct bytes text)
{
    size_t size;
    char *repaired = utf8_repair(text, &size);
    json_t *string = repaired ? json_stringn_nocheck(repaired, size) : NULL;
    free(repaired);
    return string;
}

json_t *json_of_string(const char *text)
{
    return text ? json_of_bytes(bytes_of_string(text)) : json_null();
}
