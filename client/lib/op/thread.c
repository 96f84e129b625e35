/* A caller that reads its own answer from the socket saves a switch of threads. So while callers
 * are busy, this thread leaves the socket to them, and only looks in now and then. */
#include "client/lib/op/thread.h"

#include "client/lib/memory/parallel.h"
#include "client/lib/op/wait.h"

#include <stdio.h>
#include <stdlib.h>

#define NAP (2 * MILLISECOND)

struct progress_thread {
    pthread_t id;
    struct tensord_thread_options options;
    struct byte_queue hints; /* each terminated */
    bool is_unasked;         /* the library has started it for itself */
    bool is_napping;
    bool has_ended;
    bool is_joined;
};

static bool has_events(const tensord_client *client)
{
    return client->thread->options.on_events && !TAILQ_EMPTY(&client->events);
}

/* Whether a callback or a fetch will be due that no caller would wait for. */
static bool must_listen(const tensord_client *client)
{
    return (client->thread->options.on_events && client->notifying) || client->gpu_loans;
}

static bool is_needed(const tensord_client *client, const struct wait *wait)
{
    return has_events(client) || byte_queue_size(&client->thread->hints) ||
           client->state > CLIENT_CLOSING || (wait->never_leads && must_listen(client));
}

void thread_add_hint(tensord_client *client, struct bytes text)
{
    struct progress_thread *thread = client->thread;
    uint8_t *room =
        thread && thread->options.on_hint ? byte_queue_extend(&thread->hints, text.size + 1) : NULL;
    if (room)
        snprintf((char *)room, text.size + 1, "%-*.*s", (int)text.size, BYTES_FORMAT(text));
}

static void deliver_hints(tensord_client *client)
{
    struct progress_thread *thread = client->thread;
    struct byte_queue hints = thread->hints;
    thread->hints = (struct byte_queue){0};
    while (byte_queue_size(&hints) && client->state == CLIENT_OPEN) {
        const char *text = (const char *)byte_queue_peek(&hints).data;
        client_unlock(client);
        thread->options.on_hint(thread->options.context, text);
        client_relock(client);
        byte_queue_consume(&hints, strlen(text) + 1);
    }
    byte_queue_release(&hints);
}

static void *run(void *argument)
{
    tensord_client *client = argument;
    client_relock(client);
    struct progress_thread *thread = client->thread;
    struct wait wait = {.is_over = is_needed};
    for (uint64_t calls = client->calls;;) {
        client_work(client, &wait);
        if (byte_queue_size(&thread->hints)) {
            deliver_hints(client);
            continue;
        }
        if (has_events(client)) {
            client_unlock(client);
            thread->options.on_events(thread->options.context);
            client_relock(client);
            continue;
        }
        if (client->state > CLIENT_CLOSING)
            break;
        wait.never_leads = calls != client->calls && !must_listen(client);
        calls = client->calls;
        thread->is_napping = wait.never_leads;
        client_sleep(client, &wait, wait.never_leads ? monotonic_now() + NAP : TENSORD_FOREVER);
        thread->is_napping = false;
        if (wait.never_leads && !client->leader)
            connection_refresh(&client->connection);
    }
    thread->has_ended = true;
    client_leave(client);
    return NULL;
}

static bool start(tensord_client *client, const struct tensord_thread_options *options,
                  struct error *error)
{
    if (client->thread && client->thread->is_unasked) {
        client->thread->options = *options;
        client->thread->is_unasked = false;
        return true;
    }
    if (client->thread)
        return error_set(error, STATUS_ALREADY_EXISTS, "the client has a progress thread already");
    struct progress_thread *thread = calloc(1, sizeof(*thread));
    if (!thread)
        return error_no_memory(error);
    thread->options = *options;
    int failure = start_quiet_thread(&thread->id, run, client);
    if (failure) {
        free(thread);
        return error_set_errno(error, failure, "cannot start the progress thread");
    }
    pthread_setname_np(thread->id, "tensord");
    client->thread = thread;
    client->users++;
    return true;
}

bool thread_ensure(tensord_client *client, struct error *error)
{
    if (client->thread)
        return true;
    if (!start(client, &(struct tensord_thread_options){0}, error))
        return false;
    client->thread->is_unasked = true;
    return true;
}

tensord_status tensord_start_thread(tensord_client *client,
                                    const struct tensord_thread_options *given_options,
                                    tensord_error **error_out)
{
    struct tensord_thread_options options;
    struct error error;
    if (!api_read_options(&options, sizeof(options), given_options, &error) ||
        !client_enter(client, &error))
        return api_fail(&error, error_out);
    bool ok = start(client, &options, &error);
    client_leave(client);
    return ok ? TENSORD_OK : api_fail(&error, error_out);
}

bool thread_flushes_soon(const tensord_client *client)
{
    return client->thread && client->thread->is_napping;
}

static bool has_ended(const tensord_client *client, const struct wait *wait)
{
    (void)wait;
    return client->thread->has_ended;
}

void thread_join(tensord_client *client)
{
    struct progress_thread *thread = client->thread;
    if (!thread || thread->is_joined || pthread_equal(thread->id, pthread_self()))
        return;
    client_wait(client, &(struct wait){.is_over = has_ended, .never_leads = true}, TENSORD_FOREVER);
    /* It has let go of the lock for the last time. */
    if (!thread->is_joined)
        pthread_join(thread->id, NULL);
    thread->is_joined = true;
}

void thread_free(struct progress_thread *thread)
{
    if (thread && !thread->is_joined)
        pthread_detach(thread->id);
    if (thread)
        byte_queue_release(&thread->hints);
    free(thread);
}
