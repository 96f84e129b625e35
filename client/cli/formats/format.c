#include "client/cli/formats/format.h"

#include "client/cli/formats/shard_index.h"
#include "common/tensor.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

bool has_suffix(const char *text, const char *suffix)
{
    size_t size = strlen(text);
    return size >= strlen(suffix) && strcasecmp(text + size - strlen(suffix), suffix) == 0;
}

enum format format_of_path(const char *path)
{
    static const struct {
        const char *suffix;
        enum format format;
    } endings[] = {
        {".npy", FORMAT_NPY}, {".safetensors", FORMAT_SAFETENSORS},
        {"/", FORMAT_SHARDS}, {".bin", FORMAT_RAW},
        {".raw", FORMAT_RAW}, {".dat", FORMAT_RAW},
    };
    struct stat status;
    if (strcmp(path, "-") != 0 && stat(path, &status) == 0 && S_ISDIR(status.st_mode))
        return FORMAT_SHARDS;
    for (size_t i = 0; i < ARRAY_SIZE(endings); i++)
        if (has_suffix(path, endings[i].suffix))
            return endings[i].format;
    return FORMAT_UNKNOWN;
}

bool format_parse(const char *name, enum format *format, struct error *error)
{
    static const char *const names[] = {
        [FORMAT_NPY] = "npy",
        [FORMAT_SAFETENSORS] = "safetensors",
        [FORMAT_SHARDS] = "shards",
        [FORMAT_RAW] = "raw",
    };
    for (*format = FORMAT_NPY; *format < ARRAY_SIZE(names); (*format)++)
        if (strcasecmp(name + (name[0] == '.'), names[*format]) == 0)
            return true;
    return error_set(error, STATUS_INVALID_ARGUMENT,
                     "unknown format \"%.100s\"; there are npy, safetensors, shards and raw", name);
}

static const char *skip_spaces(const char *text)
{
    return text + strspn(text, " \t\r\n");
}

bool shape_parse(const char *text, uint64_t *dims, size_t *rank, struct error *error)
{
    const char *at = skip_spaces(text);
    const char *closer = *at == '(' ? ")" : *at == '[' ? "]" : "";
    at = skip_spaces(at + strlen(closer));

    for (*rank = 0; isdigit((unsigned char)*at); (*rank)++) {
        if (*rank == TENSOR_DIMS_MAX)
            return error_set(error, STATUS_INVALID_ARGUMENT, "a shape has at most %d dimensions",
                             TENSOR_DIMS_MAX);
        char *end;
        dims[*rank] = strtoull(at, &end, 10);
        at = skip_spaces(end);
        at = skip_spaces(at + (*at == ',' || *at == 'x' || *at == 'X'));
    }
    if (strncmp(at, closer, strlen(closer)) == 0 && *skip_spaces(at + strlen(closer)) == '\0')
        return true;
    return error_set(error, STATUS_INVALID_ARGUMENT, "\"%.100s\" is not a shape, such as 2,3",
                     text);
}
