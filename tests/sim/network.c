/* Simulated links: link_io on one side, and the deliveries that follow on the other. */
#include "common/peer_features.h"
#include "tests/sim/sim.h"

#include <inttypes.h>
#include <stdlib.h>

#define ROOM_FOR(count, capacity) REQUIRE((count) < (capacity), "the simulation has room")

static void push_ordered(struct end *from, struct packet packet)
{
    struct end *to = from->other;
    ROOM_FOR(to->ordered_count, QUEUE_MAX);
    if (to->is_up)
        to->ordered[to->ordered_count++] = packet;
    else
        free(packet.message);
}

static void send_message(void *link, const struct wire_message *message, bool lazy)
{
    (void)lazy;
    struct end *end = link;
    REQUIRE(end->is_up, "nothing is sent without a link");
    uint8_t encoded[8 * KIB];
    size_t size = wire_encode(message, encoded, sizeof(encoded));
    REQUIRE(size <= sizeof(encoded), "a message is small");
    if (size == 0)
        end->must_close = true;
    if (!end->must_close)
        push_ordered(end, (struct packet){memcpy(sure_malloc(size), encoded, size), .size = size});
}

static void check_reach(const struct end *end, const struct range_list *ranges)
{
    REQUIRE(!ranges->is_on_gpu || end->uses_rdma, "the CPU does not touch GPU memory");
}

/* The address is all that a sender learns, and it writes there without asking again. */
static enum exposure expose(void *link, struct inbound *inbound, struct error *error)
{
    struct end *end = link;
    check_reach(end, inbound->ranges);
    if (is_unlucky()) {
        error_no_memory(error);
        return EXPOSURE_FAILED;
    }
    const struct range *range = &inbound->ranges->ranges[0];
    inbound->target.remote_addr =
        (uint64_t)(CONTAINER_OF(range->memory, struct read, buffer) - world.reads);
    inbound->target.rkey = (uint32_t)range->offset;
    if (!one_in(4))
        return EXPOSURE_READY;
    end->exposing[end->exposing_count++] = inbound;
    return EXPOSURE_PENDING;
}

static bool start_write(void *link, struct outbound *outbound, struct error *error)
{
    struct end *end = link;
    ROOM_FOR(end->writing_count, WORK_MAX);
    if (outbound->bytes)
        check_reach(end, outbound->layout);
    if (outbound->bytes && outbound->layout->is_on_gpu) {
        void *memory = outbound->layout->ranges[0].memory;
        REQUIRE(!CONTAINER_OF(memory, struct tensor, content)->is_busy, "a busy GPU is left alone");
        if (one_in(4))
            return error_set(error, REFUSED_FOR_NO_RAIL, "no rail");
    }
    if (is_unlucky())
        return error_no_memory(error);
    end->writings[end->writing_count++] = (struct writing){outbound, false};
    return true;
}

static void stop_write(void *link, struct outbound *outbound)
{
    struct end *end = link;
    size_t at = 0;
    while (at < end->writing_count && end->writings[at].outbound != outbound)
        at++;
    REQUIRE(at < end->writing_count, "only a write in progress is stopped");
    end->writings[at].is_finished = true;
}

static void reset(void *link, const struct error *why)
{
    struct end *end = link;
    trace("%s resets its link: %s", end->host->name, why->message);
    REQUIRE_IF_HONEST(why->status != STATUS_INTERNAL, "a daemon keeps to the protocol");
    world.resets++;
    end->must_close = true;
}

static const struct link_io io = {send_message, expose, start_write, stop_write, reset};

bool is_being_read(const struct host *host, const uint8_t *memory)
{
    for (size_t i = 0; i < host->digest_count; i++)
        if (host->digests[i]->source.layout->ranges[0].memory == memory)
            return true;
    for (int other = 0; other < HOSTS; other++) {
        const struct end *end = &world.ends[host->number][other];
        for (size_t i = 0; i < end->writing_count; i++) {
            const struct outbound *outbound = end->writings[i].outbound;
            if (outbound->bytes && outbound->layout->ranges[0].memory == memory)
                return true;
        }
    }
    return false;
}

void end_close(struct end *end)
{
    if (!end->is_up)
        return;
    trace("%s loses its link to %s", end->host->name, end->other->host->name);
    for (size_t i = 0; i < end->ordered_count; i++)
        free(end->ordered[i].message);
    end->ordered_count = end->chunk_count = end->writing_count = end->exposing_count = 0;
    end->is_up = end->must_close = end->is_frozen = false;
    rendezvous_link_down(end->peer, &(struct error){STATUS_UNAVAILABLE, "the link was cut"});
}

void close_reset_links(void)
{
    for (int a = 0; a < HOSTS; a++)
        for (int b = 0; b < HOSTS; b++)
            if (world.ends[a][b].must_close)
                end_close(&world.ends[a][b]);
}

void end_forget_peer(struct end *end)
{
    if (end->is_up || !end->peer)
        return;
    trace("%s forgets %s", end->host->name, end->other->host->name);
    world.has_lapsed |= !end->host->is_being_replaced;
    rendezvous_peer_free(end->peer);
    end->peer = NULL;
}

static void know_peer(struct end *end)
{
    struct host *other = end->other->host;
    if (end->peer_boot != other->boot)
        end_forget_peer(end);
    while (!end->peer) {
        end->peer = rendezvous_peer_new(end->host->rv, other->boot, other->name);
        end->peer_boot = other->boot;
        end->session = ++world.last_identity;
    }
    end->is_up = true;
}

static void announce(struct end *end)
{
    rendezvous_peer_set_features(end->peer, one_in(50) ? 0 : PEER_FEATURES_KNOWN);
    rendezvous_link_up(end->peer, &io, end, end->uses_rdma ? "rdma" : "tcp", end->other->session);
    rendezvous_route_bind(end->host->routes[end->other->host->number], end->peer);
}

void link_connect(struct end *end)
{
    struct end *other = end->other;
    if (end->is_up && other->is_up)
        return;
    end_close(end);
    end_close(other);
    trace("%s and %s connect", end->host->name, other->host->name);
    end->uses_rdma = other->uses_rdma = end != other && !one_in(4);
    know_peer(end);
    know_peer(other);
    announce(end);
    if (other != end)
        announce(other);
}

static void garble(struct wire_message *message)
{
    static const enum wire_type types[] = {
        WIRE_META_DATA_UPDATE, WIRE_TENSOR_RE_REQUEST, WIRE_TENSOR_REQUEST, WIRE_ERROR_STATUS,
        WIRE_SETTLE,           WIRE_SETTLED,           WIRE_SETTLE_ACK,
    };
    message->type = one_in(3) ? types[below(ARRAY_SIZE(types))] : message->type;
    message->number += one_in(3) ? below(5) - 2 : 0;
    message->request_index += one_in(6);
    message->meta = one_in(6) ? NULL : message->meta;
    message->user = message->user.size ? message->user : bytes_of_string("ann");
    message->content_follows ^= one_in(4);
    message->expects_details ^= one_in(4);
    message->has_checksum ^= one_in(4);
    message->wants_answer ^= one_in(4);
    message->code = one_in(4) ? (int32_t)below(20) - 1 : message->code;
    message->part_start += one_in(6);
    message->posted = one_in(4) ? below(TENSOR_BYTES) : message->posted;
}

static void deliver_message(struct end *end, struct bytes encoded)
{
    struct wire_message message;
    struct wire_storage storage;
    struct error error;
    if (wire_decode(encoded, &message, &storage, &error)) {
        trace("%s gets %s for %" PRIu64 " from %s, code %d", end->host->name,
              wire_type_name(message.type), message.number, end->other->host->name, message.code);
        message.sends_parts &= !one_in(8); /* as from release 0.1.0 */
        bool lies = world.has_liars && end != end->other && one_in(6);
        if (!lies || one_in(2))
            rendezvous_on_message(end->peer, &message);
        if (lies) {
            garble(&message);
            rendezvous_on_message(end->peer, &message);
        }
    } else {
        REQUIRE(world.failures_per_thousand, "every message decodes");
        end->must_close = true;
    }
    wire_storage_release(&storage);
}

static bool deliver_ordered(struct end *end)
{
    if (end->ordered_count == 0)
        return false;
    struct packet packet = end->ordered[0];
    memmove(end->ordered, end->ordered + 1, --end->ordered_count * sizeof(packet));
    if (packet.message)
        deliver_message(end, (struct bytes){packet.message, packet.size});
    else
        rendezvous_on_content(end->peer, packet.index, 0);
    free(packet.message);
    return true;
}

static bool deliver_chunk(struct end *end)
{
    if (end->chunk_count == 0)
        return false;
    size_t chosen = below(end->chunk_count);
    struct packet chunk = end->chunks[chosen];
    end->chunks[chosen] = end->chunks[--end->chunk_count];
    trace("%s gets %zu bytes for %" PRIu32, end->host->name, chunk.size, chunk.index);
    REQUIRE_IF_HONEST(!chunk.destination->has_ended, "a returned buffer is not written");
    struct inbound *inbound = rendezvous_find_inbound(end->peer, chunk.index);
    if (inbound && end != end->other && one_in(16)) {
        trace("they went down with a path");
        inbound->has_lost_content = true;
    } else if (inbound && inbound->ranges->is_on_gpu && one_in(8)) {
        trace("they came by TCP");
        inbound->has_discarded_content = true;
    } else {
        memcpy(chunk.destination->buffer + chunk.offset, chunk.content, chunk.size);
    }
    rendezvous_on_content(end->peer, chunk.index, chunk.size);
    return true;
}

static void post_chunk(struct end *end, struct writing *writing)
{
    struct outbound *outbound = writing->outbound;
    struct packet chunk = {.index = outbound->index, .offset = outbound->posted};
    if (outbound->bytes == 0) {
        push_ordered(end, chunk);
        writing->is_finished = true;
        return;
    }
    uint64_t left = outbound->bytes - outbound->posted;
    chunk.size = one_in(2) ? left : 1 + below(left);
    chunk.offset += outbound->target.rkey + outbound->offset;
    chunk.destination = &world.reads[outbound->target.remote_addr];
    struct range_walk source = {.layout = outbound->layout, .selection = outbound->selection};
    for (size_t i = 0; i < chunk.size; i++)
        chunk.content[i] = *byte_at(&source, outbound->posted++);
    writing->is_finished = outbound->posted == outbound->bytes;
    ROOM_FOR(end->other->chunk_count, QUEUE_MAX);
    if (end->other->is_up)
        end->other->chunks[end->other->chunk_count++] = chunk;
}

static bool continue_write(struct end *end)
{
    if (end->writing_count == 0)
        return false;
    struct writing *writing = &end->writings[below(end->writing_count)];
    bool fails = !writing->is_finished && is_unlucky();
    if (!writing->is_finished && !fails) {
        post_chunk(end, writing);
        return true;
    }
    struct outbound *outbound = writing->outbound;
    *writing = end->writings[--end->writing_count];
    static const struct error failure = {STATUS_RESOURCE_EXHAUSTED, "no registration"};
    rendezvous_on_written(end->peer, outbound, fails ? &failure : NULL);
    return true;
}

static bool finish_exposure(struct end *end)
{
    if (end->exposing_count == 0)
        return false;
    static const struct error failure = {STATUS_RESOURCE_EXHAUSTED, "no registration"};
    rendezvous_on_exposed(end->peer, end->exposing[--end->exposing_count],
                          is_unlucky() ? &failure : NULL);
    return true;
}

bool end_step(struct end *end)
{
    static bool (*const kinds[])(struct end *) = {deliver_ordered, deliver_chunk, continue_write,
                                                  finish_exposure};
    if (!end->is_up || end->is_frozen)
        return false;
    size_t first = below(ARRAY_SIZE(kinds));
    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
        if (kinds[(first + i) % ARRAY_SIZE(kinds)](end))
            return true;
    return false;
}
