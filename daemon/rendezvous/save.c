#include "daemon/rendezvous/receive.h"
#include "daemon/rendezvous/saved.h"
#include "daemon/rendezvous/staging.h"

struct saver {
    const struct save_io *io;
    struct arena arena; /* for the ranges of one record */
    bool has_failed;
};

/* A message with the one that it points to. */
struct cause_message {
    Pb__SavedCause cause;
    Pb__SavedSite site;
};

static void put(struct saver *saver, const Pb__SavedRecord *record)
{
    saver->has_failed = saver->has_failed || !saver->io->put(saver->io->host, record);
    arena_release(&saver->arena);
    arena_init(&saver->arena, SIZE_MAX);
}

static Pb__SavedKey save_key(struct tensor_key key)
{
    Pb__SavedKey saved = PB__SAVED_KEY__INIT;
    saved.space = bytes_to_proto(key.space);
    saved.name = bytes_to_proto(key.name);
    saved.step = key.step;
    return saved;
}

static Pb__SavedSite save_site(const struct site *site)
{
    Pb__SavedSite saved = PB__SAVED_SITE__INIT;
    saved.client = site->caller ? site->caller->number : 0;
    saved.table = site->table;
    saved.handle = site->handle;
    return saved;
}

static Pb__SavedCause *save_cause(const struct cause *cause, struct cause_message *room)
{
    if (!cause)
        return NULL;
    *room = (struct cause_message){PB__SAVED_CAUSE__INIT, save_site(&cause->site)};
    room->cause.code = cause->status;
    room->cause.message = bytes_to_proto(bytes_of_string(cause->message));
    room->cause.role = cause->role;
    room->cause.origin = bytes_to_proto(cause->origin);
    room->cause.site = &room->site;
    return &room->cause;
}

static Pb__Range **save_ranges(struct saver *saver, const struct range_list *list, size_t *count)
{
    if (!list || list->count == 0)
        return NULL;
    Pb__Range **saved = ranges_to_proto(list, &saver->arena);
    saver->has_failed |= !saved;
    *count = saved ? list->count : 0;
    for (size_t i = 0; i < *count; i++)
        if (list->ranges[i].memory)
            saved[i]->region = saver->io->region_number(list->ranges[i].memory);
    return saved;
}

static Pb__SavedOptions save_options(struct saver *saver, const struct read_options *options,
                                     const struct range_list *selection)
{
    Pb__SavedOptions saved = PB__SAVED_OPTIONS__INIT;
    saved.mode = (Pb__Mode)options->mode;
    saved.newest = options->newest;
    saved.no_wait = options->no_wait;
    saved.checksum = options->checksum;
    saved.publication = options->publication;
    saved.ttl = options->ttl;
    saved.has_selection = selection != NULL;
    saved.selection = save_ranges(saver, selection, &saved.n_selection);
    return saved;
}

static int64_t deadline_of(const struct timer *timer)
{
    return timer->fire ? timer_time(timer) : 0;
}

static void save_publication(struct saver *saver, const struct publication *publication)
{
    static const Pb__SavedPublication__State states[] = {
        [PUBLICATION_WAITING] = PB__SAVED_PUBLICATION__STATE__WAITING,
        [PUBLICATION_LISTED] = PB__SAVED_PUBLICATION__STATE__LISTED,
        [PUBLICATION_ENDED] = PB__SAVED_PUBLICATION__STATE__ENDED,
    };
    Pb__SavedKey key = save_key(name_key(publication->name, publication->step));
    Pb__SavedSite site = save_site(&publication->site);
    Pb__Meta meta = meta_to_proto(&publication->meta);
    Pb__SavedPublication saved = PB__SAVED_PUBLICATION__INIT;
    saved.state = states[publication->state];
    saved.key = &key;
    saved.site = &site;
    saved.tag = publication->tag;
    saved.number = publication->number;
    saved.meta = &meta;
    saved.ranges = save_ranges(saver, publication->ranges, &saved.n_ranges);
    saved.user_data = bytes_to_proto(publication->user_data);
    saved.has_checksum = publication->has_checksum;
    saved.checksum = publication->checksum;
    saved.keep = publication->keep;
    saved.keep_last = publication->keep_last;
    saved.readers_left = publication->readers_left;
    saved.was_read = publication->was_read;
    saved.is_snapshot = publication->is_snapshot;
    saved.dies_with_client = publication->dies_with_caller;
    saved.tensors = publication->label.tensors;
    saved.member_of = publication->label.member_of;
    saved.ranks = publication->label.ranks;
    saved.run = publication->label.run;
    if (publication->gpu) {
        saved.is_on_gpu = true;
        saved.gpu_is_busy = publication->gpu->is_busy;
        saved.gpu_annex_bytes = publication->gpu->bytes - publication->meta.bytes;
    }
    saved.is_lingering = publication->is_lingering;
    saved.reason = publication->reason;
    saved.ttl = publication->ttl;
    saved.since = publication->since;
    saved.deadline = deadline_of(&publication->timer);
    put(saver, SAVED_RECORD(PUBLICATION, publication, &saved));
}

static void save_rule(struct saver *saver, const struct rule *rule)
{
    Pb__SavedKey key = save_key(name_key(rule->name, rule->node.major));
    Pb__SavedSite site = save_site(&rule->site);
    struct cause_message cause;
    Pb__SavedRule saved = PB__SAVED_RULE__INIT;
    saved.kind = (Pb__SavedRule__Kind)rule->kind;
    saved.key = &key;
    saved.site = &site;
    saved.tag = rule->in_caller.minor;
    saved.cause = save_cause(rule->cause, &cause);
    saved.since = rule->since;
    saved.deadline = deadline_of(&rule->timer);
    put(saver, SAVED_RECORD(RULE, rule, &saved));
}

static void save_name(struct saver *saver, struct name *name)
{
    struct ordered_node *node;
    for (node = ordered_first(&name->publications); node; node = ordered_next(node)) {
        save_publication(saver, publication_of(node));
        if (publication_of(node)->successor)
            save_publication(saver, publication_of(node)->successor);
    }
    for (node = ordered_first(&name->rules); node; node = ordered_next(node))
        save_rule(saver, rule_of(node));
}

static void save_gone_key(struct saver *saver, const struct gone_key *record)
{
    Pb__SavedKey key = save_key(name_key(record->name, record->node.major));
    Pb__SavedGoneKey saved = PB__SAVED_GONE_KEY__INIT;
    saved.key = &key;
    saved.reason = record->reason;
    saved.time = record->time;
    saved.user = (char *)record->user;
    saved.host = (char *)record->host;
    put(saver, SAVED_RECORD(GONE_KEY, gone_key, &saved));
}

/* A publication that has ended is in no name, so it is saved before the first serve that holds it.
 * Its node is free for noting that in `ended`. */
static void save_serve(struct saver *saver, const struct serve *serve, struct ordered_set *ended)
{
    struct publication *publication = serve->publication;
    if (publication && publication->state == PUBLICATION_ENDED &&
        !ordered_find(ended, 0, publication->number)) {
        ordered_insert(ended, &publication->node, 0, publication->number);
        save_publication(saver, publication);
    }
    Pb__SavedKey key = save_key(serve->name ? name_key(serve->name, serve->step)
                                            : (struct tensor_key){.step = serve->step});
    Pb__SavedOptions options = save_options(saver, &serve->options, serve->selection);
    struct cause_message cause;
    Pb__SavedServe saved = PB__SAVED_SERVE__INIT;
    saved.peer = serve->peer->boot;
    saved.id = serve_id(serve);
    saved.user = bytes_to_proto(serve->account->name);
    saved.key = &key;
    saved.options = &options;
    saved.since = serve->since;
    saved.publication = publication ? publication->number : 0;
    saved.has_claim = serve->has_claim;
    saved.cause = save_cause(serve->cause, &cause);
    put(saver, SAVED_RECORD(SERVE, serve, &saved));
}

/* One whose checksum is still being computed asks for its content again. */
static void save_unsent(struct saver *saver, const struct receive *receive, Pb__SavedReceive *saved)
{
    const struct rv_route *route = receive->route;
    if (!route->peer || !peer_is_self(route->peer))
        saved->route = bytes_to_proto(bytes_of_string(route->name));
    saved->deadline = receive->deadline;
    saved->is_patient = receive->is_patient || receive->has_hinted;
    saved->required_boot = receive->required_boot;
    saved->buffer = save_ranges(saver, receive->buffer, &saved->n_buffer);
    saved->can_allocate = receive->can_allocate;
    saved->awaits_offer = receive->awaits_offer;
    saved->fail_fast = receive->fail_fast;
    saved->confirm_later = receive->confirm_later;
    saved->is_low_priority = receive->is_low_priority;
    saved->waits_for_peer = receive->waits_for_peer;
}

static void save_receive(struct saver *saver, const struct receive *receive)
{
    static const Pb__SavedReceive__State states[] = {
        [RECEIVE_TOLD] = PB__SAVED_RECEIVE__STATE__TOLD,
        [RECEIVE_HELD] = PB__SAVED_RECEIVE__STATE__HELD,
        [RECEIVE_OVER] = PB__SAVED_RECEIVE__STATE__OVER,
    };
    AUDIT(receive->state != RECEIVE_ASKED && receive->state != RECEIVE_ENDING);
    Pb__SavedKey key = save_key(receive->key);
    Pb__SavedSite site = save_site(&receive->site);
    Pb__SavedOptions options = save_options(saver, &receive->options, receive->selection);
    options.question = bytes_to_proto(receive->question);
    Pb__SavedReceive saved = PB__SAVED_RECEIVE__INIT;
    saved.state = states[receive->state];
    saved.id = receive->id;
    saved.key = &key;
    saved.site = &site;
    saved.tag = receive_tag(receive);
    saved.options = &options;
    saved.since = receive->since;
    saved.peer = receive->peer ? receive->peer->boot : 0;
    saved.asked_boot = receive->asked_boot;
    saved.counts_at_close = receive->counts_at_close;

    Pb__Meta meta;
    struct cause_message cause;
    if (receive->state < RECEIVE_TOLD) {
        save_unsent(saver, receive, &saved);
        if (receive->has_expectation) {
            meta = meta_to_proto(&receive->expected);
            saved.expected = &meta;
        }
    } else {
        meta = meta_to_proto(&receive->meta);
        saved.meta = receive->state != RECEIVE_OVER ? &meta : NULL;
        saved.step = receive->step;
        saved.told_at = (uint64_t)receive->in_unwritten.major;
        saved.cause = save_cause(receive->cause, &cause);
        saved.wants_staging = receive->wants_staging;
        saved.was_failed_by_sender = receive->was_failed_by_sender;
    }
    put(saver, SAVED_RECORD(RECEIVE, receive, &saved));
}

/* Those that are over come first: their callers may have used their tags again. */
static void save_receives(struct saver *saver, struct rendezvous *rv)
{
    const struct rv_peer *peer;
    const struct receive *receive;
    LIST_FOREACH (peer, &rv->peers, link_in_all)
        TAILQ_FOREACH (receive, &peer->unsent_settles, link_in_settles)
            save_receive(saver, receive);
    for (struct ordered_node *node = ordered_first(&rv->receives); node;
         node = ordered_next(node)) {
        receive = ORDERED_OWNER(node, struct receive, by_index);
        if (receive->state != RECEIVE_OVER)
            save_receive(saver, receive);
    }
}

bool rendezvous_can_save(const struct rendezvous *rv)
{
    return TAILQ_EMPTY(&rv->sweeps) && !rv->abandoned_digests;
}

bool rendezvous_save(struct rendezvous *rv, const struct save_io *io)
{
    struct saver saver = {.io = io};
    arena_init(&saver.arena, SIZE_MAX);
    Pb__SavedNumbers numbers = PB__SAVED_NUMBERS__INIT;
    numbers.last_publication = rv->last_publication;
    numbers.last_receive = rv->last_receive;
    numbers.last_ticket = rv->last_ticket;
    put(&saver, SAVED_RECORD(NUMBERS, numbers, &numbers));

    struct name *name = name_at_or_after(rv, &(struct tensor_key){0});
    for (; name; name = name_next(name))
        save_name(&saver, name);
    const struct gone_key *record;
    TAILQ_FOREACH (record, &rv->history, link)
        save_gone_key(&saver, record);

    struct ordered_set ended = {0};
    const struct rv_peer *peer;
    LIST_FOREACH (peer, &rv->peers, link_in_all) {
        AUDIT(!peer->io);
        Pb__SavedSession session = PB__SAVED_SESSION__INIT;
        session.peer = peer->boot;
        session.session = peer->session;
        put(&saver, SAVED_RECORD(SESSION, session, &session));
        struct ordered_node *node = ordered_first(&peer->serves);
        for (; node; node = ordered_next(node))
            save_serve(&saver, serve_in_peer(node), &ended);
    }
    save_receives(&saver, rv);
    return !saver.has_failed;
}
