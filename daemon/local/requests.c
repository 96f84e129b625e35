/* Checks each request of a client, and hands it to the part that does the work. */
#include "common/proto_convert.h"
#include "daemon/local/client.h"
#include "daemon/peer/peers.h"
#include "daemon/report/log.h"

#include <stdlib.h>

/* A larger snapshot's release goes out at once, since its memory may be wanted for the next. */
#define LAZY_RELEASE_BYTES (256 * KIB)

static int64_t duration_of(uint64_t nanoseconds)
{
    return (int64_t)MIN(nanoseconds, DURATION_MAX);
}

static bool check_may_start(const struct client *client, const struct call *call,
                            struct error *error)
{
    if (call->tag == 0)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the request has no id");
    return !client->local->is_stopping ||
           error_set(error, STATUS_UNAVAILABLE, "the daemon is stopping");
}

static bool publish(struct client *client, const struct call *call, const Pb__Publish *message,
                    struct error *error)
{
    struct tensor_meta meta;
    if (!check_may_start(client, call, error) || !meta_from_proto(message->meta, &meta, error))
        return false;
    struct publish_request request = {
        .meta = &meta,
        .ranges = client_ranges(client, message->ranges, message->n_ranges, error),
        .annex_bytes = message->annex_bytes,
        .readers = message->readers,
        .keep = message->keep,
        .keep_last = message->keep_last,
        .ttl = duration_of(message->ttl_ns),
        .user_data = bytes_from_proto(message->user_data),
        .has_checksum = message->has_checksum,
        .checksum = message->checksum,
        .dies_with_caller = message->dies_with_client,
        .is_on_gpu = message->is_on_gpu,
        .gpu_is_busy = message->gpu_is_busy,
        .label = {message->tensors, message->member_of, message->ranks, message->run},
        .snapshot_time = duration_of(message->snapshot_ns),
        .is_snapshot = message->snapshot && meta.bytes < LAZY_RELEASE_BYTES,
    };
    /* A client that publishes and then receives is woken once, for both answers. */
    if (message->unhurried && byte_queue_size(&client->stream.input))
        client->unhurried_id = call->tag;
    bool has_started =
        request.ranges && rendezvous_publish(client->local->services.rv, call, &request, error);
    client->unhurried_id = 0;
    return has_started;
}

static struct receive_request plain_fields_of(const Pb__Receive *message)
{
    return (struct receive_request){
        .options =
            {
                .mode = (enum read_mode)message->mode,
                .newest = message->newest,
                .no_wait = message->no_wait,
                .checksum = message->checksum,
                .publication = message->publication,
                .ttl = duration_of(message->ttl_ns),
            },
        .boot = message->boot,
        .timeout = duration_of(message->timeout_ns),
        .can_allocate = message->can_allocate,
        .fail_fast = message->fail_fast,
        .confirm_later = message->confirm_later,
        .confirm_lazily = message->confirm_lazily,
        .is_low_priority = message->low_priority,
        .waits_for_peer = message->wait_for_peer,
        .is_patient = message->patient,
        .is_timed = message->timed,
        .question = bytes_from_proto(message->question),
    };
}

static bool receive(struct client *client, const struct call *call, const Pb__Receive *message,
                    struct error *error)
{
    const struct local_services *services = &client->local->services;
    struct receive_request request = plain_fields_of(message);
    struct tensor_meta expected;
    request.expected = message->expected ? &expected : NULL;
    if ((unsigned)message->mode >= MODE_COUNT)
        return error_set(error, STATUS_UNIMPLEMENTED, "unknown mode %u", (unsigned)message->mode);
    if (!check_may_start(client, call, error) ||
        (message->expected && !meta_from_proto(message->expected, &expected, error)) ||
        !(request.route = peers_route(services->peers, bytes_from_proto(message->peer), error)) ||
        !(request.buffer = client_ranges(client, message->buffer, message->n_buffer, error)))
        return false;
    if (message->has_selection || message->n_selection) {
        request.selection =
            ranges_from_proto(message->selection, message->n_selection, NULL, NULL, error);
        if (!request.selection) {
            local_free_ranges(request.buffer);
            return false;
        }
    }
    return rendezvous_receive(services->rv, call, &request, error);
}

static void offer(struct client *client, const struct call *call, const Pb__Offer *message)
{
    struct rendezvous *rv = client->local->services.rv;
    struct error error;
    struct range_list *buffer = client_ranges(client, message->buffer, message->n_buffer, &error);
    if (buffer)
        rendezvous_offer(rv, &client->caller, call->tag, buffer);
    else
        rendezvous_finish(
            rv, &call->site, call->tag,
            &(struct ending){.status = error.status, .message = bytes_of_string(error.message)});
}

static bool finish(struct client *client, const struct call *call, const Pb__Finish *message)
{
    if (message->target == 0)
        client_hurry(client);
    client->local->services.context->counters.delta_saved_bytes += message->saved_bytes;
    rendezvous_finish(client->local->services.rv, &call->site, message->target,
                      &(struct ending){
                          .status = message->code ? status_of_failure(message->code) : STATUS_OK,
                          .message = bytes_from_proto(message->message),
                          .origin = bytes_from_proto(message->origin),
                          .copy_time = duration_of(message->copy_ns),
                      });
    return true;
}

static bool fail(struct client *client, const struct call *call, const Pb__Fail *message,
                 struct error *error)
{
    struct fail_request request = {
        .status = (enum status)MIN(message->code, STATUS_COUNT),
        .message = bytes_from_proto(message->message),
        .origin = bytes_from_proto(message->origin),
        .ttl = duration_of(message->ttl_ns),
        .is_abort = message->abort,
    };
    return rendezvous_fail(client->local->services.rv, call, &request, error);
}

static void on_removed(struct caller *caller, uint64_t tag, uint64_t count,
                       const struct error *error)
{
    Pb__Done done = PB__DONE__INIT;
    done.count = count;
    if (error)
        client_reply(client_of(caller), tag, error);
    else
        client_reply_with(client_of(caller), tag, &done);
}

static bool remove_keys(struct client *client, const struct call *call, const Pb__Remove *message,
                        struct error *error)
{
    if ((unsigned)message->scope > REMOVE_PREFIX)
        return error_set(error, STATUS_UNIMPLEMENTED, "unknown scope %u", (unsigned)message->scope);
    return rendezvous_remove(client->local->services.rv, call, (enum remove_scope)message->scope,
                             on_removed, error);
}

/* For the operations whose success needs no more words. */
static bool acknowledge(struct client *client, const struct call *call, bool succeeded)
{
    if (succeeded)
        client_reply(client, call->tag, NULL);
    return succeeded;
}

static bool attach(struct client *client, const struct call *call, const Pb__Attach *message,
                   struct error *error)
{
    uint64_t trimmed = 0;
    if (client_attach(client, message, &trimmed, error))
        return acknowledge(client, call, true);
    if (error->status != STATUS_RESOURCE_EXHAUSTED)
        return false;
    /* No transfer has failed yet: the client may ask for less, or ask again after the trim. */
    int64_t time = monotonic_now();
    if (time - client->refusal_logged_at >= SECOND) {
        client->refusal_logged_at = time;
        log_warning("refused memory to %s (pid %u) of user %s: %s", client->caller.process,
                    client->caller.pid, client->caller.user, error->message);
    }
    Pb__Done done = PB__DONE__INIT;
    done.count = trimmed;
    done.code = error->status;
    done.message = bytes_to_proto(bytes_of_string(error->message));
    client_reply_with(client, call->tag, &done);
    return true;
}

/* On success, the reply has been sent or will be. */
static bool start(struct client *client, const struct call *call, const Pb__Request *request,
                  struct error *error)
{
    switch (request->operation_case) {
    case PB__REQUEST__OPERATION_PUBLISH:
        return publish(client, call, request->publish, error);
    case PB__REQUEST__OPERATION_RECEIVE:
        return receive(client, call, request->receive, error);
    case PB__REQUEST__OPERATION_OFFER:
        offer(client, call, request->offer);
        return true;
    case PB__REQUEST__OPERATION_FINISH:
        return acknowledge(client, call, finish(client, call, request->finish));
    case PB__REQUEST__OPERATION_ATTACH:
        return attach(client, call, request->attach, error);
    case PB__REQUEST__OPERATION_DETACH:
        return acknowledge(client, call, client_detach(client, request->detach->region, error));
    case PB__REQUEST__OPERATION_FAIL:
        return acknowledge(client, call, fail(client, call, request->fail, error));
    case PB__REQUEST__OPERATION_PROMISE:
        return acknowledge(client, call,
                           check_may_start(client, call, error) &&
                               rendezvous_promise(client->local->services.rv, call, error));
    case PB__REQUEST__OPERATION_REMOVE:
        return remove_keys(client, call, request->remove, error);
    case PB__REQUEST__OPERATION_ADD_TABLE:
        return client_add_table(client, call->tag, request->add_table, error);
    case PB__REQUEST__OPERATION_QUERY:
        return client_query(client, call, request->query, error);
    case PB__REQUEST__OPERATION_AWAITING:
        rendezvous_awaiting(client->local->services.rv, &client->caller, request->awaiting->target);
        return true;
    case PB__REQUEST__OPERATION_SUPPLY:
        client_supply(client, call, request->supply);
        return true;
    case PB__REQUEST__OPERATION_PROVE:
        return check_may_start(client, call, error) &&
               client_prove(client, call->tag, request->prove, error);
    case PB__REQUEST__OPERATION_GPU_NOTE:
        client_note_gpu(client, request->gpu_note);
        return true;
    default:
        return error_set(error, STATUS_UNIMPLEMENTED,
                         "the daemon does not know this request: upgrade the daemon");
    }
}

static const char *transfer_phase_of(const Pb__Request *request)
{
    switch (request->operation_case) {
    case PB__REQUEST__OPERATION_PUBLISH:
        return "publishing";
    case PB__REQUEST__OPERATION_RECEIVE:
        return "asking";
    default:
        return NULL;
    }
}

bool client_handle(struct client *client, const Pb__Request *request, struct error *error)
{
    if (!client->has_greeted)
        return client_greet(client, request, error);
    struct call call = {
        .site = {&client->caller, request->table, request->handle},
        .tag = request->id,
        .key = {bytes_from_proto(request->space), bytes_from_proto(request->name), request->step},
    };
    if (start(client, &call, request, error))
        return true;
    const char *phase = transfer_phase_of(request);
    if (phase && error->status == STATUS_RESOURCE_EXHAUSTED)
        client_reply_over_limit(client, &call, phase,
                                request->operation_case == PB__REQUEST__OPERATION_RECEIVE, error);
    else
        client_reply(client, call.tag, error);
    return true;
}
