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

bool json_print(FILE *stream, const json_t *value, size_t flags)
{
    char *plain = json_dumps(value, flags);
    if (!plain)
        return false;
    text_print_json(stream, bytes_of_string(plain));
    free(plain);
    return !ferror(stream);
}

char *json_to_text(const json_t *value, size_t flags)
{
    char *text = NULL;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        return NULL;
    bool is_whole = json_print(stream, value, flags);
    if (fclose(stream) == 0 && is_whole)
        return text;
    free(text);
    return NULL;
}
