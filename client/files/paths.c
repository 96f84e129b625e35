#include "client/files/paths.h"

#include "common/util.h"

#include <stdio.h>
#include <strings.h>
#include <sys/random.h>
#include <sys/stat.h>

char *hidden_path_in(const char *folder)
{
    unsigned long long number;
    char *path;
    if (getrandom(&number, sizeof(number), 0) < 0 ||
        asprintf(&path, "%s/.tensord-%016llx", folder, number) < 0)
        return NULL;
    return path;
}

bool has_suffix(const char *text, const char *suffix)
{
    size_t size = strlen(text);
    return size >= strlen(suffix) && strcasecmp(text + size - strlen(suffix), suffix) == 0;
}

tensord_format format_of_path(const char *path)
{
    static const struct {
        const char *suffix;
        tensord_format format;
    } endings[] = {
        {".npy", TENSORD_FORMAT_NPY}, {".safetensors", TENSORD_FORMAT_SAFETENSORS},
        {"/", TENSORD_FORMAT_SHARDS}, {".bin", TENSORD_FORMAT_RAW},
        {".raw", TENSORD_FORMAT_RAW}, {".dat", TENSORD_FORMAT_RAW},
    };
    struct stat status;
    if (strcmp(path, "-") != 0 && stat(path, &status) == 0 && S_ISDIR(status.st_mode))
        return TENSORD_FORMAT_SHARDS;
    for (size_t i = 0; i < ARRAY_SIZE(endings); i++)
        if (has_suffix(path, endings[i].suffix))
            return endings[i].format;
    return TENSORD_FORMAT_AUTO;
}
