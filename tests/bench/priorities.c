/* The reader of priorities.py. It pulls "urgent" from one peer again and again, while a second
 * client pulls "bulk" from each of the others without a pause. It prints each urgent pull's
 * seconds.
 *
 *     priorities SOCKET PULLS BULK_BYTES low|normal URGENT_PEER [BULK_PEER]...
 */
#include "client/lib/tensord.h"
#include "common/util.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define URGENT_BYTES MIB
#define WARM_UP_PULLS 20
/* Pulls start at random times, so that they do not fall in step with the bulk's chunks. */
#define PAUSE_MAX_MICROSECONDS 40000
#define BULK_PEERS_MAX 64

struct bulk_load {
    tensord_client *client;
    char **peers;
    size_t peer_count;
    uint64_t flags;
    tensord_block *blocks[BULK_PEERS_MAX];
    atomic_bool is_stopping;
};

static tensord_error *failure;

static void check(tensord_status status)
{
    if (status == TENSORD_OK)
        return;
    fprintf(stderr, "%s: %s\n", tensord_status_name(status),
            failure ? tensord_error_message(failure) : "a bulk pull failed");
    exit(EXIT_FAILURE);
}

static void pull(tensord_client *client, const char *peer, const char *name, tensord_block *block,
                 uint64_t flags, uint64_t tag)
{
    check(tensord_receive(client,
                          TENSORD_OPTIONS(receive, .peer = peer, .name = name, .flags = flags,
                                          .tag = tag, .data = tensord_block_data(block),
                                          .bytes = tensord_block_size(block),
                                          .timeout_ns = 600 * TENSORD_SECOND),
                          NULL, &failure));
}

static void *pull_bulk(void *argument)
{
    struct bulk_load *load = argument;
    for (size_t i = 0; i < load->peer_count; i++)
        pull(load->client, load->peers[i], "bulk", load->blocks[i], load->flags, i);
    struct tensord_event event;
    while (!load->is_stopping) {
        if (!tensord_poll(load->client, &event, 1, TENSORD_SECOND / 10))
            continue;
        check(event.status);
        pull(load->client, load->peers[event.tag], "bulk", load->blocks[event.tag], load->flags,
             event.tag);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    if (argc < 6 || argc > 6 + BULK_PEERS_MAX)
        return 2;
    long pulls = strtol(argv[2], NULL, 10);
    struct bulk_load load = {
        .peers = argv + 6,
        .peer_count = (size_t)argc - 6,
        .flags = TENSORD_NOTIFY | (strcmp(argv[4], "low") == 0 ? TENSORD_LOW_PRIORITY : 0),
    };
    tensord_client *client;
    tensord_block *block;
    check(tensord_connect(TENSORD_OPTIONS(connect, .socket = argv[1]), &client, &failure));
    check(tensord_connect(TENSORD_OPTIONS(connect, .socket = argv[1]), &load.client, &failure));
    check(tensord_alloc(client, URGENT_BYTES, &block, &failure));
    for (size_t i = 0; i < load.peer_count; i++)
        check(tensord_alloc(load.client, strtoull(argv[3], NULL, 10), &load.blocks[i], &failure));

    pthread_t thread;
    if (pthread_create(&thread, NULL, pull_bulk, &load) != 0)
        return EXIT_FAILURE;
    for (long i = -WARM_UP_PULLS; i < pulls; i++) {
        usleep(arc4random_uniform(PAUSE_MAX_MICROSECONDS));
        int64_t start = monotonic_now();
        pull(client, argv[5], "urgent", block, 0, 0);
        if (i >= 0)
            printf("%.6f\n", (double)(monotonic_now() - start) / SECOND);
        fflush(stdout);
    }
    load.is_stopping = true;
    pthread_join(thread, NULL);
    return EXIT_SUCCESS;
}
