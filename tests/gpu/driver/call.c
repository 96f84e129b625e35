/* The way into every call, and the life of the process: start, fork and exit. */
#include <stdarg.h>
#include <stdio.h>

#include "tests/gpu/driver/driver.h"

__thread struct caller caller;
pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t driver_changed = PTHREAD_COND_INITIALIZER;

static enum {
    LOADED,
    RUNNING,
    FORKED,
    EXITED,
} state;
static pthread_key_t thread_end;

void broken(const char *format, ...)
{
    char text[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "test driver: %s: %s\n", caller.call ? caller.call : "a control", text);
    abort();
}

void *zeroed(size_t size)
{
    void *memory = calloc(1, size ? size : 1);
    if (!memory)
        broken("no memory for %zu bytes", size);
    return memory;
}

void driver_unlock(const int *unused)
{
    (void)unused;
    pthread_mutex_unlock(&driver_lock);
}

static int check_state(unsigned traits)
{
    static uint64_t threads;
    if (!caller.id) {
        caller.id = ++threads;
        pthread_setspecific(thread_end, &caller);
    }
    if (state == LOADED && traits & INITIALISES)
        state = RUNNING;
    if (state != RUNNING)
        return state == EXITED ? NV_ERROR_DEINITIALIZED : NV_ERROR_NOT_INITIALIZED;
    if (caller.in_host_function)
        return NV_ERROR_NOT_PERMITTED;
    if (traits & NEEDS_CONTEXT && !current_context())
        return NV_ERROR_INVALID_CONTEXT;
    return traits & UNSAFE_IN_CAPTURE ? capture_check_unsafe_call() : CUDA_OK;
}

int call_enter(const char *name, unsigned traits)
{
    caller.call = name;
    COUNT(calls, 1);
    int status = check_state(traits);
    if (status) {
        COUNT(refused_calls, 1);
        return status;
    }

    struct context *context = current_context();
    status = caller.as_test ? CUDA_OK : injected_failure(name, traits & CLEANS_UP);
    if (context && status == NV_ERROR_ILLEGAL_ADDRESS)
        context_fault(context);
    if (context && !status && !(traits & SURVIVES_FAULT))
        status = context->fault;
    caller.owed = status;
    return traits & CLEANS_UP ? CUDA_OK : status;
}

static void check_pushes(void *unused)
{
    (void)unused;
    caller.call = "the end of a thread";
    if (caller.pushes)
        broken("%u contexts were pushed and never popped", caller.pushes);
}

static void before_fork(void)
{
    pthread_mutex_lock(&driver_lock);
}

static void in_parent(void)
{
    driver_unlock(NULL);
}

static void in_child(void)
{
    if (state == RUNNING)
        state = FORKED;
    driver_changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    driver_unlock(NULL);
}

__attribute__((constructor)) static void at_load(void)
{
    pthread_key_create(&thread_end, check_pushes);
    pthread_atfork(before_fork, in_parent, in_child);
}

__attribute__((destructor)) static void at_process_exit(void)
{
    LOCKED;
    if (state == RUNNING && !(profile & MAY_LEAK)) {
        check_pushes(NULL);
        caller.call = "exit";
        objects_must_be_gone(NULL);
    }
    state = EXITED;
}

int cuInit(unsigned flags)
{
    ENTER(INITIALISES | SURVIVES_FAULT);
    return flags ? NV_ERROR_INVALID_VALUE : CUDA_OK;
}

int cuDriverGetVersion(int *version)
{
    LOCKED;
    *version = profile & NO_BATCH ? 12040 : 13000;
    return CUDA_OK;
}

int cuGetErrorName(int status, const char **name)
{
#define NAME_ERROR(error, value)      \
    case value:                       \
        *name = "CUDA_ERROR_" #error; \
        return CUDA_OK;
    switch (status) {
        CUDA_ERRORS(NAME_ERROR)
    case CUDA_OK:
        *name = "CUDA_SUCCESS";
        return CUDA_OK;
    default:
        *name = NULL;
        return NV_ERROR_INVALID_VALUE;
    }
}
