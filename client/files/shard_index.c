#include "client/files/shard_index.h"

#include "client/files/paths.h"

#include <iconv.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#define INDEX_ENDING ".index.json"

bool shard_name_check(const char *name, const char *suffix, struct error *error)
{
    bool is_plain = name[0] != '.' && strlen(name) <= NAME_MAX;
    for (const char *at = name; *at; at++)
        is_plain &= *at != '/' && *at != '\\' && (unsigned char)*at >= ' ';
    if (is_plain && has_suffix(name, suffix))
        return true;
    return error_set(error, STATUS_INVALID_ARGUMENT,
                     "\"%.300s\" is not a plain file name that ends in %s", name, suffix);
}

bool is_shard_index_name(const char *name)
{
    const char *rest = strcasestr(name, ".safetensors.");
    return rest && strcasestr(rest, ".index.") && has_suffix(rest, ".json");
}

bool shard_index_name_check(const char *name, struct error *error)
{
    return shard_name_check(name, is_shard_index_name(name) ? ".json" : SHARD_INDEX_SUFFIX, error);
}

bool shard_twin(const char *path, char *twin, size_t capacity)
{
    if (has_suffix(path, SHARD_INDEX_SUFFIX))
        snprintf(twin, capacity, "%.*s", (int)(strlen(path) - strlen(INDEX_ENDING)), path);
    else if (has_suffix(path, ".safetensors"))
        snprintf(twin, capacity, "%s" INDEX_ENDING, path);
    else
        return false;
    return true;
}

bool shard_refuse_twin(const char *folder, const char *twin, struct error *error)
{
    return error_set(error, STATUS_ALREADY_EXISTS,
                     "%s has %s from another checkpoint, which loaders could take instead of this "
                     "one; remove it, or name another folder",
                     folder, twin);
}

bool shard_index_check(json_t *index, struct error *error)
{
    json_t *map = json_object_get(index, "weight_map");
    if (!json_is_object(map))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "it has no \"weight_map\" object, and so is no index of shards");
    const char *tensor;
    json_t *file;
    json_object_foreach (map, tensor, file) {
        if (!json_is_string(file) || strlen(json_string_value(file)) != json_string_length(file))
            return error_set(error, STATUS_INVALID_ARGUMENT, "it names no file for \"%.200s\"",
                             tensor);
        if (!shard_name_check(json_string_value(file), ".safetensors", error))
            return error_prefix(error, "the file of \"%.200s\"", tensor);
    }
    return true;
}

static json_t *parse_utf8(struct bytes text, struct error *error)
{
    const struct bytes mark = bytes_of_string("\xEF\xBB\xBF");
    size_t skipped = bytes_start_with(text, mark) ? mark.size : 0;
    json_error_t fault;
    json_t *index =
        json_loadb((const char *)text.data + skipped, text.size - skipped, JSON_ALLOW_NUL, &fault);
    if (!index)
        error_set(error, STATUS_INVALID_ARGUMENT, "line %d is not valid JSON: %s", fault.line,
                  fault.text);
    return index;
}

/* PowerShell and Notepad save this. */
static json_t *parse_utf16(struct bytes text, struct error *error)
{
    size_t capacity = 2 * text.size;
    char *converted = malloc(capacity);
    if (!converted) {
        error_no_memory(error);
        return NULL;
    }
    char *input = (char *)text.data;
    char *output = converted;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter != -1) {
        iconv(converter, &input, &text.size, &output, &capacity);
        iconv_close(converter);
    }

    json_t *index = NULL;
    if (text.size > 0)
        error_set(error, STATUS_INVALID_ARGUMENT, "cannot read it as UTF-16; save it as UTF-8");
    else
        index =
            parse_utf8((struct bytes){(uint8_t *)converted, (size_t)(output - converted)}, error);
    free(converted);
    return index;
}

json_t *shard_index_parse(struct bytes text, struct error *error)
{
    bool is_utf16 = bytes_start_with(text, bytes_of_string("\xFF\xFE")) ||
                    bytes_start_with(text, bytes_of_string("\xFE\xFF"));
    json_t *index = is_utf16 ? parse_utf16(text, error) : parse_utf8(text, error);
    if (index && !shard_index_check(index, error)) {
        json_decref(index);
        return NULL;
    }
    return index;
}
