/* A loop, workers and a debug store, with the log going to memory. For a checked fixture. */
#pragma once

#include "common/callstack/writer.h"
#include "daemon/report/debug_store.h"

struct report_fixture {
    struct settings settings;
    struct context context;
    struct debug_store *store;
    unsigned loads_pending;
    struct error last_load; /* STATUS_OK after a success */
    int log_fd;
    int real_stderr;
    char *log;
};

extern struct report_fixture fixture;

void report_fixture_open(void);
void report_fixture_close(void);

/* These leave the load pending. They return NULL, and fill last_load, if the store refuses. */
struct debug_ticket *fixture_add_source(struct debug_source source);
struct debug_ticket *fixture_add_stack(const struct stack_frame *frames, size_t count);

void fixture_finish_loads(void);

/* All that was logged so far. It lasts until the next call. */
const char *fixture_log(void);

#define assert_contains(text, part) \
    ck_assert_msg(strstr(text, part), "no %s in: %.2000s", #part, text)
