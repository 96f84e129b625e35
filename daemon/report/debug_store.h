/* Clients' debug tables. Tables with the same content are held once. Loop thread only. */
#pragma once

#include "daemon/context.h"
#include "daemon/report/failure.h"

struct debug_store;

/* One client's hold on a table, which may still be loading or may have failed to. */
struct debug_ticket;

/* An archive by descriptor or bytes, or else its records. */
struct debug_source {
    int fd; /* or -1; the store closes it whatever happens */
    struct bytes archive;
    struct bytes handle_map;
    struct bytes source_ranges;
    struct bytes top_class;
};

/* `error` is NULL on success. */
typedef void debug_loaded(void *argument, const struct error *error);

struct debug_store *debug_store_new(struct context *context, struct error *error);

/* After every ticket is released and the workers are idle. Accepts NULL. */
void debug_store_free(struct debug_store *store);

/* Copies what it needs. Unless it returns NULL, `loaded` is called once, after this returns and
 * even if the ticket is released first. A table of a few KiB can be used at once. */
struct debug_ticket *debug_store_add(struct debug_store *store, const struct debug_source *source,
                                     debug_loaded *loaded, void *argument, struct error *error);

/* After an upgrade: takes the records, decodes them at once, and ignores the limit. Both give NULL
 * only without memory. The original of a copy must not be loading. */
struct records;
struct debug_ticket *debug_store_restore(struct debug_store *store, struct records *records,
                                         struct error *error);
struct debug_ticket *debug_ticket_copy(const struct debug_ticket *original, struct error *error);

/* Before the workers are freed. Accepts NULL. */
void debug_ticket_release(struct debug_ticket *ticket);

struct stack_request {
    const struct debug_ticket *ticket; /* NULL: the process gave no call site */
    int64_t handle;
    enum stack_role role;
    const char *host;
    const char *process;
    uint32_t pid;
    const char *user;
    bool with_source;
    size_t budget;       /* frames in the middle are left out, and marked, to stay within it */
    struct bytes origin; /* comes on top of the budget */
};

/* An encoded CallStack, which says so if the table or handle is of no use. The caller frees its
 * data. Empty without memory. */
struct bytes debug_stack_encode(const struct stack_request *request);

/* The innermost frame, as `model.py:141 in forward`, or NULL. The caller frees it. */
char *debug_stack_line(const struct debug_ticket *ticket, int64_t handle);
