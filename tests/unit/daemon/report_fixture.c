#include "tests/unit/daemon/report_fixture.h"

#include "daemon/report/log_queue.h"
#include "daemon/workers.h"

#include <check.h>
#include <event2/event.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct report_fixture fixture;

void report_fixture_open(void)
{
    fixture.settings.limits.debug_tables = 64 * MIB;
    fixture.context.settings = &fixture.settings;
    fixture.context.base = event_base_new();
    fixture.context.workers = workers_new(fixture.context.base, 1, &fixture.last_load);
    fixture.store = debug_store_new(&fixture.context, &fixture.last_load);
    fixture.real_stderr = dup(STDERR_FILENO);
    fixture.log_fd = memfd_create("log", 0);
    ck_assert(fixture.context.workers && fixture.store && fixture.log_fd >= 0);
    dup2(fixture.log_fd, STDERR_FILENO);
}

void report_fixture_close(void)
{
    fixture_log();
    dup2(fixture.real_stderr, STDERR_FILENO);
    workers_free(fixture.context.workers);
    ck_assert_uint_eq(fixture.loads_pending, 0);
    ck_assert_uint_eq(fixture.context.counters.debug_tables, 0);
    ck_assert_uint_eq(fixture.context.counters.debug_table_bytes, 0);
    debug_store_free(fixture.store);
    event_base_free(fixture.context.base);
    free(fixture.log);
    fixture = (struct report_fixture){0};
}

static void on_loaded(void *argument, const struct error *error)
{
    (void)argument;
    fixture.loads_pending--;
    fixture.last_load = error ? *error : (struct error){STATUS_OK, ""};
}

struct debug_ticket *fixture_add_source(struct debug_source source)
{
    unsigned before = fixture.loads_pending;
    struct debug_ticket *ticket =
        debug_store_add(fixture.store, &source, on_loaded, NULL, &fixture.last_load);
    ck_assert_uint_eq(fixture.loads_pending, before);
    fixture.loads_pending += ticket != NULL;
    return ticket;
}

struct debug_ticket *fixture_add_stack(const struct stack_frame *frames, size_t count)
{
    struct debug_source source = {.fd = -1};
    struct error error;
    struct table_writer *writer = table_writer_new();
    ck_assert(table_writer_add(writer, 0, bytes_of_string("op"), frames, count, &error));
    ck_assert(table_writer_finish(writer, &source.handle_map, &source.source_ranges, &error));
    struct debug_ticket *ticket = fixture_add_source(source);
    table_writer_free(writer);
    return ticket;
}

void fixture_finish_loads(void)
{
    while (fixture.loads_pending)
        event_base_loop(fixture.context.base, EVLOOP_ONCE);
}

const char *fixture_log(void)
{
    log_queue_drain(60 * SECOND);
    size_t size = (size_t)lseek(fixture.log_fd, 0, SEEK_END);
    free(fixture.log);
    fixture.log = calloc(1, size + 1);
    ck_assert_int_eq(pread(fixture.log_fd, fixture.log, size, 0), (ssize_t)size);
    return fixture.log;
}
