#include "daemon/transport/verbs/setup_message.h"

#include "common/proto_convert.h"
#include "common/text.h"
#include "proto/rails.pb-c.h"

#define UNPACK_BUDGET (256 * KIB)
#define NUMBER_24_BITS_MAX 0xffffffU
/* A probe, and a write of messages, must each fit in one message. */
#define MAX_MESSAGE_MIN (16 * KIB)

static size_t pack(const Pb__RailSetup *setup, uint8_t *output)
{
    AUDIT(pb__rail_setup__get_packed_size(setup) <= SETUP_MESSAGE_MAX);
    return pb__rail_setup__pack(setup, output);
}

struct rail_storage {
    Pb__Rail rail;
    Pb__RailAddress addresses[RAIL_ADDRESSES_MAX];
    Pb__RailAddress *pointers[RAIL_ADDRESSES_MAX];
};

static Pb__Rail *rail_to_proto(const struct rail *rail, struct rail_storage *storage)
{
    for (size_t i = 0; i < rail->address_count; i++) {
        Pb__RailAddress *address = storage->pointers[i] = &storage->addresses[i];
        pb__rail_address__init(address);
        address->gid =
            bytes_to_proto((struct bytes){rail->addresses[i].gid.raw, sizeof(union ibv_gid)});
        address->type = rail->addresses[i].type;
    }
    Pb__Rail *result = &storage->rail;
    pb__rail__init(result);
    result->device = bytes_to_proto(bytes_of_string(rail->device));
    result->port = rail->port;
    result->lid = rail->lid;
    result->needs_grh = rail->needs_grh;
    result->is_down = rail->is_down;
    result->mtu = rail->mtu;
    result->max_message = rail->max_message;
    result->n_addresses = rail->address_count;
    result->addresses = storage->pointers;
    return result;
}

static size_t write_offer(const struct offer *offer, uint8_t *output)
{
    struct rail_storage storage[RAILS_MAX];
    Pb__Rail *rails[RAILS_MAX];
    for (size_t i = 0; i < offer->count; i++)
        rails[i] = rail_to_proto(&offer->rails[i], &storage[i]);
    Pb__RailOffer body = PB__RAIL_OFFER__INIT;
    body.version = SETUP_VERSION_WITH_PATHS;
    body.n_rails = offer->count;
    body.rails = rails;
    Pb__RailSetup setup = PB__RAIL_SETUP__INIT;
    setup.step_case = PB__RAIL_SETUP__STEP_OFFER;
    setup.offer = &body;
    return pack(&setup, output);
}

static Pb__RailPath *path_to_proto(struct rail_pair path, Pb__RailPath *result)
{
    pb__rail_path__init(result);
    result->leader_rail = path.leader_rail;
    result->follower_rail = path.follower_rail;
    result->leader_address = path.leader_address;
    result->follower_address = path.follower_address;
    return result;
}

static Pb__FurtherLane *further_to_proto(const struct lane_end *end, Pb__FurtherLane *result)
{
    pb__further_lane__init(result);
    result->queue_pair = end->queue_pair;
    result->first_packet = end->first_packet;
    result->key = end->key;
    result->receives = end->receives;
    return result;
}

static size_t write_lane(const struct setup_message *message, uint8_t *output)
{
    Pb__RailPath storage[PATHS_MAX + 1];
    Pb__RailPath *chosen[PATHS_MAX];
    for (size_t i = 0; i < message->chosen_count; i++)
        chosen[i] = path_to_proto(message->chosen[i], &storage[i]);
    Pb__LaneEnd body = PB__LANE_END__INIT;
    body.path = path_to_proto(message->plan.rails, &storage[PATHS_MAX]);
    body.ordered = message->plan.ordered;
    body.n_chosen = message->chosen_count;
    body.chosen = chosen;
    body.refusal = bytes_to_proto(bytes_of_string(message->text));
    body.number = message->plan.number;
    body.is_doubtful = message->plan.is_doubtful;
    body.queue_pair = message->ends[0].queue_pair;
    body.first_packet = message->ends[0].first_packet;
    body.key = message->ends[0].key;
    body.receives = message->ends[0].receives;
    Pb__FurtherLane lanes[RAIL_LANES_MAX];
    Pb__FurtherLane *further[RAIL_LANES_MAX];
    for (size_t i = 1; i < message->end_count; i++)
        further[body.n_further++] = further_to_proto(&message->ends[i], &lanes[i]);
    body.further = further;
    Pb__RailSetup setup = PB__RAIL_SETUP__INIT;
    setup.step_case = PB__RAIL_SETUP__STEP_LANE;
    setup.lane = &body;
    return pack(&setup, output);
}

static size_t write_closed(const struct setup_message *message, uint8_t *output)
{
    Pb__PathClosed body = PB__PATH_CLOSED__INIT;
    body.number = message->plan.number;
    body.why = bytes_to_proto(bytes_of_string(message->text));
    body.n_counts = ARRAY_SIZE(message->counts);
    body.counts = (uint32_t *)message->counts;
    Pb__RailSetup setup = PB__RAIL_SETUP__INIT;
    setup.step_case = PB__RAIL_SETUP__STEP_CLOSED;
    setup.closed = &body;
    return pack(&setup, output);
}

static size_t write_lost(const struct setup_message *message, uint8_t *output)
{
    uint32_t indexes[ARRAY_SIZE(message->lost)];
    uint64_t bytes[ARRAY_SIZE(message->lost)];
    for (size_t i = 0; i < message->lost_count; i++) {
        indexes[i] = message->lost[i].index;
        bytes[i] = message->lost[i].bytes;
    }
    Pb__LostContent body = PB__LOST_CONTENT__INIT;
    body.n_indexes = body.n_bytes = message->lost_count;
    body.indexes = indexes;
    body.bytes = bytes;
    Pb__RailSetup setup = PB__RAIL_SETUP__INIT;
    setup.step_case = PB__RAIL_SETUP__STEP_LOST;
    setup.lost = &body;
    return pack(&setup, output);
}

size_t setup_message_write(const struct setup_message *message, uint8_t output[SETUP_MESSAGE_MAX])
{
    if (message->kind == SETUP_OFFER)
        return write_offer(&message->offer, output);
    if (message->kind == SETUP_LANE)
        return write_lane(message, output);
    if (message->kind == SETUP_CLOSED)
        return write_closed(message, output);
    if (message->kind == SETUP_LOST)
        return write_lost(message, output);
    Pb__RailSetup setup = PB__RAIL_SETUP__INIT;
    if (message->kind == SETUP_KEEP) {
        setup.step_case = PB__RAIL_SETUP__STEP_KEEP;
        setup.keep = message->plan.number;
    } else {
        setup.step_case = PB__RAIL_SETUP__STEP_FAILURE;
        setup.failure = bytes_to_proto(bytes_of_string(message->text));
    }
    return pack(&setup, output);
}

static bool refuse(struct error *error, const char *what)
{
    return error_set(error, STATUS_UNAVAILABLE, "the peer's RDMA set-up has %s", what);
}

static void read_text(ProtobufCBinaryData field, char *text, size_t capacity)
{
    utf8_copy(text, capacity, bytes_from_proto(field));
}

static bool read_rail(const Pb__Rail *input, struct rail *rail, struct error *error)
{
    if (input->mtu < 256 || input->mtu > 4096 || !powerof2(input->mtu))
        return refuse(error, "an impossible MTU");
    if (input->max_message < MAX_MESSAGE_MIN)
        return refuse(error, "too small a message limit");
    if (input->port > UINT8_MAX || input->lid > UINT16_MAX || !input->n_addresses)
        return refuse(error, "a rail without a valid address");
    *rail = (struct rail){
        .port = (uint8_t)input->port,
        .lid = (uint16_t)input->lid,
        .needs_grh = input->needs_grh,
        .is_down = input->is_down,
        .mtu = input->mtu,
        .max_message = input->max_message,
        .address_count = MIN(input->n_addresses, RAIL_ADDRESSES_MAX),
    };
    read_text(input->device, rail->device, sizeof(rail->device));
    for (size_t i = 0; i < rail->address_count; i++) {
        const Pb__RailAddress *address = input->addresses[i];
        if (address->gid.len != sizeof(union ibv_gid) || address->type > IBV_GID_TYPE_ROCE_V2)
            return refuse(error, "a malformed GID");
        memcpy(rail->addresses[i].gid.raw, address->gid.data, address->gid.len);
        rail->addresses[i].type = address->type;
    }
    return true;
}

static bool read_offer(const Pb__RailOffer *input, struct offer *offer, struct error *error)
{
    /* A higher version is fine: that peer goes down to the version in our offer. */
    if (!input->version)
        return refuse(error, "no version");
    if (!input->n_rails)
        return refuse(error, "no rail");
    offer->version = input->version;
    offer->count = MIN(input->n_rails, RAILS_MAX);
    for (size_t i = 0; i < offer->count; i++)
        if (!read_rail(input->rails[i], &offer->rails[i], error))
            return false;
    return true;
}

static bool is_in(const struct offer *offer, uint32_t rail, uint32_t address)
{
    return rail < offer->count && address < offer->rails[rail].address_count;
}

static bool read_path(const Pb__RailPath *input, const struct offer *leader,
                      const struct offer *follower, struct rail_pair *path, struct error *error)
{
    if (!input || !is_in(leader, input->leader_rail, input->leader_address) ||
        !is_in(follower, input->follower_rail, input->follower_address))
        return refuse(error, "a path that was not offered");
    *path = (struct rail_pair){(uint8_t)input->leader_rail, (uint8_t)input->follower_rail,
                               (uint8_t)input->leader_address, (uint8_t)input->follower_address};
    return true;
}

static bool is_possible(const struct lane_end *end)
{
    return end->queue_pair <= NUMBER_24_BITS_MAX && end->first_packet <= NUMBER_24_BITS_MAX &&
           end->receives >= LANE_DEPTH_MIN && end->receives <= LANE_RECEIVES_MAX;
}

static bool read_lane(const Pb__LaneEnd *input, const struct offer *leader,
                      const struct offer *follower, struct setup_message *message,
                      struct error *error)
{
    if (!read_path(input->path, leader, follower, &message->plan.rails, error))
        return false;
    if (input->n_chosen > PATHS_MAX)
        return refuse(error, "too many paths");
    message->chosen_count = input->n_chosen;
    for (size_t i = 0; i < input->n_chosen; i++)
        if (!read_path(input->chosen[i], leader, follower, &message->chosen[i], error))
            return false;
    message->plan.ordered = input->ordered;
    message->plan.number = input->number;
    message->plan.is_doubtful = input->is_doubtful;
    message->end_count = MIN(1 + input->n_further, RAIL_LANES_MAX);
    message->ends[0] =
        (struct lane_end){input->queue_pair, input->first_packet, input->key, input->receives};
    for (size_t i = 1; i < message->end_count; i++) {
        const Pb__FurtherLane *lane = input->further[i - 1];
        message->ends[i] =
            (struct lane_end){lane->queue_pair, lane->first_packet, lane->key, lane->receives};
    }
    read_text(input->refusal, message->text, sizeof(message->text));
    for (size_t i = 0; i < message->end_count && !message->text[0]; i++)
        if (!is_possible(&message->ends[i]))
            return refuse(error, "an impossible queue pair");
    return true;
}

static void read_closed(const Pb__PathClosed *input, struct setup_message *message)
{
    message->plan.number = input->number;
    read_text(input->why, message->text, sizeof(message->text));
    for (size_t i = 0; i < MIN(input->n_counts, ARRAY_SIZE(message->counts)); i++)
        message->counts[i] = input->counts[i];
}

static bool read_lost(const Pb__LostContent *input, struct setup_message *message,
                      struct error *error)
{
    if (input->n_indexes != input->n_bytes || input->n_indexes > ARRAY_SIZE(message->lost))
        return refuse(error, "a malformed list of lost content");
    message->lost_count = input->n_indexes;
    for (size_t i = 0; i < message->lost_count; i++)
        message->lost[i] = (struct lost_content){input->indexes[i], input->bytes[i]};
    return true;
}

static bool read_step(const Pb__RailSetup *input, const struct offer *leader,
                      const struct offer *follower, struct setup_message *message,
                      struct error *error)
{
    switch (input ? input->step_case : PB__RAIL_SETUP__STEP__NOT_SET) {
    case PB__RAIL_SETUP__STEP_OFFER:
        message->kind = SETUP_OFFER;
        return read_offer(input->offer, &message->offer, error);
    case PB__RAIL_SETUP__STEP_LANE:
        message->kind = SETUP_LANE;
        return read_lane(input->lane, leader, follower, message, error);
    case PB__RAIL_SETUP__STEP_FAILURE:
        message->kind = SETUP_FAILURE;
        read_text(input->failure, message->text, sizeof(message->text));
        return true;
    case PB__RAIL_SETUP__STEP_CLOSED:
        message->kind = SETUP_CLOSED;
        read_closed(input->closed, message);
        return true;
    case PB__RAIL_SETUP__STEP_KEEP:
        message->kind = SETUP_KEEP;
        message->plan.number = input->keep;
        return true;
    case PB__RAIL_SETUP__STEP_LOST:
        message->kind = SETUP_LOST;
        return read_lost(input->lost, message, error);
    default:
        return refuse(error, "a message that does not parse");
    }
}

bool setup_message_read(struct bytes input, const struct offer *leader,
                        const struct offer *follower, struct setup_message *message,
                        struct error *error)
{
    *message = (struct setup_message){0};
    struct arena arena;
    arena_init(&arena, UNPACK_BUDGET);
    bool read = read_step(pb__rail_setup__unpack(&arena.allocator, input.size, input.data), leader,
                          follower, message, error);
    arena_release(&arena);
    return read;
}
