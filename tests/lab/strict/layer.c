#include "tests/lab/strict/layer.h"

#include <dlfcn.h>
#include <err.h>
#include <errno.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

pthread_mutex_t layer_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct layer_settings settings;
static unsigned random_state;
static void *records;

void *real_symbol(const char *name, void *_Atomic *found)
{
    if (*found)
        return *found;
    void *library = dlopen("libibverbs.so.1", RTLD_NOW);
    void *symbol = library ? dlsym(library, name) : NULL;
    if (!symbol)
        errx(EXIT_FAILURE, "strict adapter: %s", dlerror());
    *found = symbol;
    return symbol;
}

static const char *variable(const char *name)
{
    return getenv(name) ?: "";
}

static void read_settings(void)
{
    settings.profile = profile_named(variable("STRICT_PROFILE"));
    if (!settings.profile)
        errx(EXIT_FAILURE, "STRICT_PROFILE must be connectx-ib, connectx-roce or broadcom");
    settings.one_to_one = strcmp(variable("STRICT_ONE_TO_ONE"), "1") == 0;
    settings.slow_neighbours = strcmp(variable("STRICT_SLOW_NEIGHBOURS"), "1") == 0;
    for (const char *rail = variable("STRICT_DEAD_RAILS"); *rail; rail++) {
        if (*rail >= '0' && *rail <= '7')
            settings.dead_rails |= 1U << (*rail - '0');
        else if (*rail != ',')
            errx(EXIT_FAILURE, "STRICT_DEAD_RAILS must list rails from 0 to 7, such as 2,5");
    }
    random_state = (unsigned)strtoul(variable("STRICT_SEED"), NULL, 10);
}

const struct layer_settings *layer_settings(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_settings);
    return &settings;
}

int layer_lock(void)
{
    return pthread_mutex_lock(&layer_mutex);
}

void layer_unlock(const int *unused)
{
    (void)unused;
    pthread_mutex_unlock(&layer_mutex);
}

static int by_object(const void *a, const void *b)
{
    uintptr_t first, second;
    memcpy(&first, a, sizeof(first));
    memcpy(&second, b, sizeof(second));
    return (first > second) - (first < second);
}

void record_add(void *record)
{
    if (!tsearch(record, &records, by_object))
        abort();
}

void record_remove(void *record)
{
    tdelete(record, &records, by_object);
}

void *record_of(const void *object)
{
    void **node = tfind(&object, &records, by_object);
    if (!node) {
        finding(EINVAL, "a call names an object that was destroyed, or that the layer never saw");
        abort();
    }
    return *node;
}

unsigned random_below(unsigned limit)
{
    return (unsigned)rand_r(&random_state) % limit;
}

int finding(int code, const char *format, ...)
{
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    fprintf(stderr, "strict adapter: %s\n", text);
    return errno = code;
}

void *allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        errx(EXIT_FAILURE, "strict adapter: out of memory");
    return memory;
}

void sleep_for(int64_t nanoseconds)
{
    struct timespec left = {nanoseconds / SECOND, nanoseconds % SECOND};
    while (clock_nanosleep(CLOCK_MONOTONIC, 0, &left, &left) == EINTR)
        continue;
}

void await_firmware(void)
{
    sleep_for(MILLISECOND);
}
