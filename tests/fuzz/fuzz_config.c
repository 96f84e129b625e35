/* The input as a configuration file, and as one --set. */
#include "daemon/config/config.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void load(const struct config_source *source)
{
    struct settings settings;
    struct error error = {0};
    if (!config_load(source, &settings, &error)) {
        assert(error.status != STATUS_OK && error.message[0]);
        return;
    }
    FILE *sink = fopen("/dev/null", "we");
    config_print(sink, &settings);
    fclose(sink);
    config_free(&settings);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char path[32];
    int fd = memfd_create("ini", MFD_CLOEXEC);
    if (write(fd, data, size) != (ssize_t)size)
        abort();
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    load(&(struct config_source){.file = path});
    close(fd);

    char *override = strndup((const char *)data, size);
    load(&(struct config_source){.overrides = &(const char *){override}, .override_count = 1});
    free(override);
    return 0;
}
