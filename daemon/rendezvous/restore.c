#include "daemon/rendezvous/inquiry.h"
#include "daemon/rendezvous/route.h"
#include "daemon/rendezvous/saved.h"
#include "daemon/rendezvous/staging.h"

static bool refuse(struct error *error, const char *what)
{
    return error_set(error, STATUS_DATA_LOSS, "the saved state has a %s that makes no sense", what);
}

static bool restore_site(const struct restore_io *io, const Pb__SavedSite *saved, struct site *site)
{
    if (!saved)
        return false;
    *site = (struct site){saved->client ? io->find_caller(io->host, saved->client) : NULL,
                          saved->table, saved->handle};
    return site->caller || !saved->client;
}

static bool restore_key(const Pb__SavedKey *saved, struct tensor_key *key)
{
    if (!saved)
        return false;
    *key = (struct tensor_key){bytes_from_proto(saved->space), bytes_from_proto(saved->name),
                               saved->step};
    return key->space.size <= TENSOR_SPACE_MAX && key->name.size <= TENSOR_NAME_MAX;
}

static bool restore_call(const struct restore_io *io, const Pb__SavedSite *site,
                         const Pb__SavedKey *key, uint64_t tag, struct call *call)
{
    call->tag = tag;
    return restore_site(io, site, &call->site) && call->site.caller &&
           restore_key(key, &call->key) && call->key.space.size;
}

/* Sets `cause` to NULL if none was saved. */
static bool restore_cause(const struct restore_io *io, const Pb__SavedCause *saved,
                          struct cause **cause)
{
    struct site site;
    *cause = NULL;
    if (!saved || saved->role > ROLE_PROMISED || !restore_site(io, saved->site, &site))
        return !saved;
    enum status status = status_of_failure(saved->code);
    struct bytes message = bytes_from_proto(saved->message);
    *cause = saved->origin.len && site.caller
                 ? cause_of_caller(&site, status, message, bytes_from_proto(saved->origin))
                 : cause_new(status, &site, (enum stack_role)saved->role, message);
    return true;
}

static struct range_list *restore_ranges(const struct restore_io *io, Pb__Range *const *saved,
                                         size_t count, struct error *error)
{
    struct range_list *ranges = ranges_from_proto(saved, count, io->find_region, io->host, error);
    if (ranges)
        io->hold_ranges(ranges);
    return ranges;
}

static bool restore_options(const Pb__SavedOptions *saved, struct read_options *options,
                            struct range_list **selection, struct error *error)
{
    if (!saved || (unsigned)saved->mode >= MODE_COUNT)
        return refuse(error, "request");
    *options = (struct read_options){
        .mode = (enum read_mode)saved->mode,
        .newest = saved->newest,
        .no_wait = saved->no_wait,
        .checksum = saved->checksum,
        .publication = saved->publication,
        .ttl = saved->ttl,
    };
    return !saved->has_selection || (*selection = ranges_from_proto(
                                         saved->selection, saved->n_selection, NULL, NULL, error));
}

static bool place_publication(struct table_restoration *restoration,
                              struct publication *publication, Pb__SavedPublication__State state)
{
    struct publication *present = publication_find(publication->name, publication->step);
    switch (state) {
    case PB__SAVED_PUBLICATION__STATE__LISTED:
        return publication_insert(publication);
    case PB__SAVED_PUBLICATION__STATE__WAITING:
        publication->state = PUBLICATION_WAITING;
        return present && (present->successor = publication);
    case PB__SAVED_PUBLICATION__STATE__ENDED:
        publication->state = PUBLICATION_ENDED;
        return ordered_insert(&restoration->ended, &publication->node, 0, publication->number);
    default:
        return false;
    }
}

static bool restore_publication(struct table_restoration *restoration,
                                const Pb__SavedPublication *saved, struct error *error)
{
    const struct restore_io *io = &restoration->io;
    struct call call;
    struct tensor_meta meta;
    if (!restore_call(io, saved->site, saved->key, saved->tag, &call) ||
        saved->reason > RELEASE_STOPPED || saved->member_of > call.key.name.size)
        return refuse(error, "tensor");
    struct publish_request request = {
        .meta = &meta,
        .ranges = restore_ranges(io, saved->ranges, saved->n_ranges, error),
        .keep = saved->keep,
        .keep_last = saved->keep_last,
        .user_data = bytes_from_proto(saved->user_data),
        .has_checksum = saved->has_checksum,
        .checksum = saved->checksum,
        .is_snapshot = saved->is_snapshot,
        .dies_with_caller = saved->dies_with_client,
        .is_on_gpu = saved->is_on_gpu,
        .gpu_is_busy = saved->gpu_is_busy,
        .annex_bytes = saved->gpu_annex_bytes,
        .label = {saved->tensors, saved->member_of, saved->ranks, saved->run},
    };
    if (!request.ranges || !meta_from_proto(saved->meta, &meta, error))
        return false;
    struct publication *publication = publication_new(restoration->rv, &call, &request);
    if (!publication)
        return error_no_memory(error);
    publication->number = saved->number;
    publication->readers_left = saved->readers_left;
    publication->was_read = saved->was_read;
    publication->reason = (enum release_reason)saved->reason;
    publication->ttl = saved->ttl;
    publication->since = saved->since;
    if (meta.bytes > publication_bytes(publication) ||
        !place_publication(restoration, publication, saved->state))
        return refuse(error, "tensor");
    if (saved->is_lingering && publication->state == PUBLICATION_ENDED)
        publication_linger(restoration->rv, publication);
    if (saved->deadline)
        publication_set_timer(restoration->rv, publication, saved->deadline);
    return true;
}

static bool restore_rule(struct table_restoration *restoration, const Pb__SavedRule *saved,
                         struct error *error)
{
    enum rule_kind kind = (enum rule_kind)saved->kind;
    struct call call;
    struct cause *cause;
    if (kind > RULE_BROKEN_PROMISE ||
        !restore_call(&restoration->io, saved->site, saved->key, saved->tag, &call) ||
        !restore_cause(&restoration->io, saved->cause, &cause) || (kind == RULE_PROMISE) != !cause)
        return refuse(error, "failure or promise");
    struct rule *rule = rule_new(restoration->rv, &call.site, &call.key, kind, call.tag);
    if (!rule)
        return error_no_memory(error);
    rule->cause = cause;
    rule->since = saved->since;
    if (cause)
        rule_set_expiry(restoration->rv, rule, saved->deadline);
    return true;
}

static bool restore_gone_key(struct rendezvous *rv, const Pb__SavedGoneKey *saved,
                             struct error *error)
{
    struct tensor_key key;
    if (!restore_key(saved->key, &key) || !key.space.size || saved->reason > RELEASE_STOPPED)
        return refuse(error, "record of a key");
    struct name *name = name_hold(rv, &key);
    if (name)
        history_add(rv, name, key.step, (enum release_reason)saved->reason, saved->time,
                    saved->user, saved->host);
    name_unref(rv, name);
    return true;
}

static bool restore_serve(struct table_restoration *restoration, const Pb__SavedServe *saved,
                          struct error *error)
{
    const struct restore_io *io = &restoration->io;
    struct rv_peer *peer = io->find_peer(io->host, saved->peer);
    struct tensor_key key;
    if (!peer || !saved->user.len || !restore_key(saved->key, &key) ||
        ordered_find(&peer->serves, 0, saved->id))
        return refuse(error, "peer's request");
    struct serve *serve = serve_new(peer, saved->id, bytes_from_proto(saved->user));
    if (!serve || (key.space.size && !(serve->name = name_hold(restoration->rv, &key))))
        return error_no_memory(error);
    serve->step = key.step;
    serve->since = saved->since;
    if (!restore_options(saved->options, &serve->options, &serve->selection, error))
        return false;
    bookkeeping_add(serve->account, &serve->charged, range_list_footprint(serve->selection));

    if (saved->cause) {
        serve->state = SERVE_FAILED;
        return restore_cause(io, saved->cause, &serve->cause) || refuse(error, "peer's request");
    }
    struct publication *publication =
        publication_of(ordered_find(&restoration->ended, 0, saved->publication));
    if (!publication && serve->name)
        publication = publication_find(serve->name, key.step);
    if (!publication || publication->number != saved->publication)
        return refuse(error, "peer's request");
    serve_hold(serve, publication, saved->has_claim);
    return true;
}

static bool restore_request(const struct restore_io *io, const Pb__SavedReceive *saved,
                            struct receive_request *request, struct tensor_meta *expected,
                            struct error *error)
{
    *request = (struct receive_request){
        .boot = saved->required_boot,
        .expected = saved->expected ? expected : NULL,
        .can_allocate = saved->can_allocate,
        .fail_fast = saved->fail_fast,
        .confirm_later = saved->confirm_later,
        .is_low_priority = saved->is_low_priority,
        .waits_for_peer = saved->waits_for_peer,
        .is_patient = saved->is_patient,
    };
    if (!restore_options(saved->options, &request->options, &request->selection, error) ||
        (saved->expected && !meta_from_proto(saved->expected, expected, error)))
        return false;
    request->question = bytes_from_proto(saved->options->question);
    return saved->state != PB__SAVED_RECEIVE__STATE__UNSENT ||
           ((request->route = io->find_route(io->host, bytes_from_proto(saved->route), error)) &&
            (request->buffer = restore_ranges(io, saved->buffer, saved->n_buffer, error)));
}

static bool restore_receive(struct table_restoration *restoration, const Pb__SavedReceive *saved,
                            struct error *error)
{
    const struct restore_io *io = &restoration->io;
    struct rendezvous *rv = restoration->rv;
    struct rv_peer *peer = saved->peer ? io->find_peer(io->host, saved->peer) : NULL;
    struct call call;
    struct cause *cause;
    if ((unsigned)saved->state > PB__SAVED_RECEIVE__STATE__OVER || (saved->peer && !peer) ||
        !restore_call(io, saved->site, saved->key, saved->tag, &call) ||
        ordered_find(&call.site.caller->receives, 0, call.tag) ||
        !restore_cause(io, saved->cause, &cause))
        return refuse(error, "receive");
    struct receive_request request;
    struct tensor_meta expected;
    if (!restore_request(io, saved, &request, &expected, error))
        return false;
    struct receive *receive = receive_new(rv, &call, &request, saved->id);
    if (!receive)
        return error_no_memory(error);
    receive->since = saved->since;
    receive->asked_boot = saved->asked_boot;
    receive->cause = cause;
    receive->counts_at_close = saved->counts_at_close;
    receive_attach(receive, peer);

    if (saved->state == PB__SAVED_RECEIVE__STATE__UNSENT) {
        receive->awaits_offer = saved->awaits_offer;
        receive_set_deadline(receive, saved->deadline);
        route_proceed_later(receive->route);
        return true;
    }
    receive->step = saved->step;
    receive->wants_staging = saved->wants_staging;
    receive->was_failed_by_sender = saved->was_failed_by_sender;
    receive_hold(receive, saved->told_at);
    if (saved->state == PB__SAVED_RECEIVE__STATE__OVER) {
        receive_settle(receive);
        receive_retire(receive);
        return true;
    }
    if (saved->state == PB__SAVED_RECEIVE__STATE__TOLD)
        receive_await_write(receive, saved->told_at);
    return meta_from_proto(saved->meta, &receive->meta, error);
}

static bool restore_session(const struct restore_io *io, const Pb__SavedSession *saved,
                            struct error *error)
{
    struct rv_peer *peer = io->find_peer(io->host, saved->peer);
    if (peer)
        peer->session = saved->session;
    return peer || refuse(error, "peer");
}

bool rendezvous_restore(struct table_restoration *restoration, const Pb__SavedRecord *record,
                        struct error *error)
{
    switch (record->kind_case) {
    case PB__SAVED_RECORD__KIND_NUMBERS:
        restoration->rv->last_publication = record->numbers->last_publication;
        restoration->rv->last_receive = record->numbers->last_receive;
        restoration->rv->last_ticket = record->numbers->last_ticket;
        return true;
    case PB__SAVED_RECORD__KIND_SESSION:
        return restore_session(&restoration->io, record->session, error);
    case PB__SAVED_RECORD__KIND_PUBLICATION:
        return restore_publication(restoration, record->publication, error);
    case PB__SAVED_RECORD__KIND_RULE:
        return restore_rule(restoration, record->rule, error);
    case PB__SAVED_RECORD__KIND_GONE_KEY:
        return restore_gone_key(restoration->rv, record->gone_key, error);
    case PB__SAVED_RECORD__KIND_SERVE:
        return restore_serve(restoration, record->serve, error);
    case PB__SAVED_RECORD__KIND_RECEIVE:
        return restore_receive(restoration, record->receive, error);
    default:
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "the saved state has a kind of record that this program does not know");
    }
}
