/* Clients take turns at the loop. While it has time, a client is served as soon as it has sent
 * something. Otherwise it joins a queue, so thousands that act at once do not stall the links. */
#include "daemon/local/client.h"

#include <event2/event.h>

#define TIME_FOR_CLIENTS (2 * MILLISECOND) /* in one turn of the loop */

bool local_has_time(struct local *local)
{
    uint64_t turn = local->services.context->turn;
    if (local->counted_turn != turn)
        local->time_spent = 0;
    local->counted_turn = turn;
    return local->time_spent < TIME_FOR_CLIENTS;
}

static void serve(struct client *client)
{
    struct local *local = client->local;
    int64_t start = monotonic_now();
    client_take_turn(client, start + TIME_FOR_CLIENTS / 2);
    local->time_spent += monotonic_now() - start;
}

void client_leave_queue(struct client *client)
{
    if (client->is_queued)
        TAILQ_REMOVE(&client->local->queue, client, in_queue);
    client->is_queued = false;
}

void client_join_queue(struct client *client)
{
    struct local *local = client->local;
    if (client->is_queued || local->is_paused)
        return;
    client->is_queued = true;
    TAILQ_INSERT_TAIL(&local->queue, client, in_queue);
    if (!evtimer_pending(local->queue_timer, NULL))
        evtimer_add(local->queue_timer, &(struct timeval){0});
}

void client_ask_for_turn(struct client *client)
{
    if (TAILQ_EMPTY(&client->local->queue) && local_has_time(client->local))
        serve(client);
    else
        client_join_queue(client);
}

void local_serve_queue(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct local *local = argument;
    local->time_spent = 0;
    const struct client *last = TAILQ_LAST(&local->queue, client_queue);
    for (bool is_last = !last; !is_last && local_has_time(local);) {
        struct client *client = TAILQ_FIRST(&local->queue);
        is_last = client == last;
        client_leave_queue(client);
        serve(client);
    }
    if (!TAILQ_EMPTY(&local->queue))
        evtimer_add(local->queue_timer, &(struct timeval){0});
}
