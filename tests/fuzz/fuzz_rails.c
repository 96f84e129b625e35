/* What a peer says about RDMA: its set-up messages, and its description of a buffer. */
#include "daemon/transport/verbs/setup_message.h"
#include "daemon/transport/verbs/target.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void read_setup(struct bytes input)
{
    static const struct offer own = {2, 2, {{.address_count = 1}, {.address_count = 2}}};
    static struct setup_message message;
    static struct setup_message again;
    static struct pairing pairing;
    struct error error;
    if (!setup_message_read(input, &own, &own, &message, &error))
        return;
    uint8_t packed[SETUP_MESSAGE_MAX];
    struct bytes written = {packed, setup_message_write(&message, packed)};
    bool read_back = setup_message_read(written, &own, &own, &again, &error);
    assert(read_back && again.kind == message.kind);

    struct rail_pair paths[PATHS_MAX];
    pairing_init(&pairing, &message.offer, &message.offer);
    pairing_choose(&pairing, PAIR_UNTRIED, paths);
}

static void read_target(struct bytes input)
{
    struct target target;
    struct error error;
    if (target_read(&target, &(struct wire_target){.scatter = input}, 1, &error) && target.ranges) {
        uint64_t bytes = target.ranges->bytes;
        size_t first = first_rail(target.rails);
        size_t last = 31 - (size_t)__builtin_clz(target.rails);
        for (uint64_t at = 0, pieces = 0; at < bytes && pieces < 100; pieces++) {
            uint64_t length = target_at(&target, at, bytes - at, pieces % 2 ? first : last).length;
            assert(length > 0 && length <= bytes - at);
            at += length;
        }
        target_at(&target, bytes - 1, 1, last);
    }
    target_release(&target);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    read_setup((struct bytes){data, size});
    read_target((struct bytes){data, size});
    return 0;
}
