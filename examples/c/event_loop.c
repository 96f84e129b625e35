/* Receives several steps at once in a poll(2) loop. It publishes them itself, on this host.
 *
 *     cc event_loop.c -o event_loop $(pkg-config --cflags --libs tensord)
 */
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <tensord.h>

#define STEPS 4

/* Counts the receives that have started: only those will have an event. */
static tensord_status start(tensord_client *client, int *pending, tensord_error **error)
{
    tensord_status status = TENSORD_OK;
    for (int64_t step = 0; step < STEPS && status == TENSORD_OK; step++) {
        const int64_t square = step * step;
        tensord_op *op; /* its event brings it back */
        status = tensord_receive(client,
                                 TENSORD_OPTIONS(receive, .flags = TENSORD_NOTIFY, .name = "square",
                                                 .step = step, .tag = (uint64_t)step),
                                 &op, error);
        if (status != TENSORD_OK)
            break;
        ++*pending;
        status = tensord_publish(client,
                                 TENSORD_OPTIONS(publish, .name = "square", .step = step,
                                                 .dtype = TENSORD_INT64, .data = &square),
                                 NULL, error);
    }
    return status;
}

static void show(const struct tensord_event *event)
{
    const struct tensord_result *result = tensord_op_result(event->op);
    if (result)
        printf("step %" PRIu64 ": %" PRId64 "\n", event->tag, *(int64_t *)result->tensor->data);
    else
        printf("step %" PRIu64 ": %s\n", event->tag, tensord_status_name(event->status));
}

int main(void)
{
    tensord_client *client;
    tensord_error *error = NULL;
    int pending = 0;
    /* The thread makes the receives' blocks, so that tensord_poll never has slow work. */
    if (tensord_connect(NULL, &client, &error) || tensord_start_thread(client, NULL, &error) ||
        start(client, &pending, &error)) {
        fprintf(stderr, "%s\n", tensord_error_message(error));
        tensord_disconnect(client); /* what is pending ends as CANCELLED, and the loop sees that */
    }
    while (pending) {
        struct tensord_event events[16];
        poll(&(struct pollfd){.fd = tensord_fd(client), .events = POLLIN}, 1, -1);
        size_t count = tensord_poll(client, events, 16, 0);
        for (size_t i = 0; i < count; i++, pending--) {
            show(&events[i]);
            tensord_op_free(events[i].op);
        }
    }
    int has_failed = error != NULL;
    tensord_error_free(error);
    tensord_close(client);
    return has_failed;
}
