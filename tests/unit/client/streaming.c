#include "tests/unit/client/streaming.h"

#include <stdio.h>
#include <stdlib.h>

#define RUNS_MAX 100

tensord_client *connect_with_thread(const struct running_daemon *daemon)
{
    tensord_client *client = daemon_connect(daemon);
    assert_ok(tensord_start_thread(client, NULL, &failure));
    return client;
}

tensord_status write_item(tensord_op *stream, int run, int number)
{
    uint8_t data[STREAM_ITEM_BYTES];
    char name[16];
    snprintf(name, sizeof(name), "%d", number);
    fill_pattern(data, sizeof(data), 1000 * run + number);
    return tensord_stream_write(stream, &(struct tensord_item){name, BYTES(data, sizeof(data))}, 0,
                                &failure);
}

tensord_status read_item(tensord_op *stream, int number, int *run)
{
    tensord_op *piece;
    tensord_group *group;
    tensord_status status = tensord_stream_read(stream, &piece, &failure);
    *run = -1;
    if (!piece)
        return status;
    assert_ok(tensord_op_group(piece, &group, &failure));
    const struct tensord_tensor *tensor = tensord_group_at(group, 0);
    const uint8_t *data = (uint8_t *)tensord_op_result(piece)->tensor->data + tensor->offset;
    ck_assert(tensord_group_count(group) == 1 && strtol(tensor->name, NULL, 10) == number);
    for (*run = 0; !has_pattern(data, STREAM_ITEM_BYTES, 1000 * *run + number); ++*run)
        if (*run == RUNS_MAX)
            ck_abort_msg("tensor %d has wrong bytes", number);
    tensord_group_free(group);
    tensord_op_free(piece);
    return status;
}
