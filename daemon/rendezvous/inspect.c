#include "daemon/rendezvous/inspect.h"

#include "daemon/rendezvous/inquiry.h"
#include "daemon/rendezvous/removal.h"

/* A page ends at this cost. What is listed costs far more than what is passed over. */
#define PAGE_COST 4096
#define LISTED_COST 16
#define SERVES_SEARCHED 16384

static struct listed_key list_publication(const struct publication *publication, int64_t time)
{
    return (struct listed_key){
        .key = name_key(publication->name, publication->step),
        .site = &publication->site,
        .time_left = timer_time(&publication->timer) - time,
        .meta = &publication->meta,
        .keep = publication->keep,
        .readers_left = publication->readers_left,
        .claims = publication->claims,
        .publication = publication->number,
        .label = publication->label,
    };
}

static struct listed_key list_rule(const struct rule *rule, int64_t time)
{
    return (struct listed_key){
        .key = name_key(rule->name, rule->node.major),
        .site = &rule->site,
        .time_left = timer_time(&rule->timer) - time,
        .is_prefix = rule->kind != RULE_FAILURE,
        .status = rule->cause->status,
        .message = rule->cause->message,
    };
}

struct page_walk {
    struct key_listing *listing;
    key_visitor *visit;
    void *argument;
    int64_t time;
    size_t cost;
};

static void visit_entry(struct page_walk *walk, struct ordered_node *node, bool is_rule)
{
    walk->cost++;
    if (is_rule ? !rule_of(node)->cause || rule_is_doomed(rule_of(node))
                : publication_is_doomed(publication_of(node)))
        return;
    struct listed_key item = is_rule ? list_rule(rule_of(node), walk->time)
                                     : list_publication(publication_of(node), walk->time);
    if (walk->listing->owner && walk->listing->owner != item.site->caller->account)
        return;
    walk->cost += LISTED_COST;
    walk->visit(walk->argument, &item);
}

/* A page ends between steps, since the cursor cannot point between two entries of one key. */
static void visit_name(struct page_walk *walk, struct name *name, int64_t first_step)
{
    struct tensor_key *last = &walk->listing->last;
    struct ordered_node *publication = ordered_at_or_after(&name->publications, first_step, 0);
    struct ordered_node *rule = ordered_at_or_after(&name->rules, first_step, 0);
    for (bool is_first = true; publication || rule; is_first = false) {
        bool is_rule = rule && (!publication || rule->major < publication->major);
        struct ordered_node **cursor = is_rule ? &rule : &publication;
        if (!is_first && walk->cost >= PAGE_COST && (*cursor)->major != last->step)
            return;
        *last = name_key(name, (*cursor)->major);
        visit_entry(walk, *cursor, is_rule);
        *cursor = ordered_next(*cursor);
    }
    *last = name_key(name, INT64_MAX);
}

/* The first name from `name` on that is under the prefix, or a later one to look on from. */
static struct name *seek(struct rendezvous *rv, const struct key_listing *listing,
                         struct name *name)
{
    struct tensor_key wanted = {name->space, listing->prefix.name, 0};
    const struct space_usage *usage =
        listing->owner ? usage_at_or_after(listing->owner, name->space) : NULL;
    if (listing->owner && !usage)
        return NULL;
    if (usage && !bytes_equal(usage->space, name->space))
        wanted.space = usage->space;
    else if (bytes_start_with(name->text, wanted.name))
        return name;
    else if (bytes_compare(name->text, wanted.name) > 0)
        wanted.name = bytes_of_string("\xFF"); /* past every name, since they are UTF-8 */
    return name_at_or_after(rv, &wanted);
}

void rendezvous_list(struct rendezvous *rv, struct key_listing *listing, key_visitor *visit,
                     void *argument)
{
    struct page_walk walk = {listing, visit, argument, now(rv), 0};
    struct tensor_key after = listing->last;
    bool resumes = listing->has_more;
    struct name *name = name_at_or_after(rv, resumes ? &after : &listing->prefix);
    listing->has_more = false;
    while (name && (listing->spans_namespaces || name_is_under(name, &listing->prefix))) {
        walk.cost++;
        struct name *found = listing->spans_namespaces ? seek(rv, listing, name) : name;
        /* A cursor must not show a user the names in a namespace that it does not use. */
        bool may_stop = !listing->owner || found == name;
        if (found != name && (walk.cost < PAGE_COST || !may_stop)) {
            name = found;
            continue;
        }
        bool is_resumed =
            resumes && bytes_equal(name->space, after.space) && bytes_equal(name->text, after.name);
        if (found == name && !(is_resumed && after.step == INT64_MAX))
            visit_name(&walk, name, is_resumed ? after.step + 1 : INT64_MIN);
        else
            listing->last = name_key(name, INT64_MAX);
        if ((listing->has_more = walk.cost >= PAGE_COST))
            return;
        name = name_next(name);
    }
}

void rendezvous_visit_unread(struct rendezvous *rv, key_visitor *visit, void *argument)
{
    int64_t time = now(rv);
    struct name *name = name_at_or_after(rv, &(struct tensor_key){0});
    for (; name; name = name_next(name)) {
        struct ordered_node *node = ordered_first(&name->publications);
        for (; node; node = ordered_next(node)) {
            const struct publication *publication = publication_of(node);
            struct listed_key item = list_publication(publication, time);
            if (!visit(argument, &item))
                return;
        }
    }
}

uint64_t rendezvous_visit_caller(struct rendezvous *rv, struct caller *caller, wait_visitor *visit,
                                 void *argument)
{
    int64_t time = now(rv);
    uint64_t left = caller->receive_count + caller->promise_count;
    struct ordered_node *node;
    for (node = ordered_first(&caller->receives); node; node = ordered_next(node)) {
        const struct receive *receive = receive_in_caller(node);
        const char *route_name = receive->route ? receive->route->name : "";
        struct listed_wait item = {
            .kind = WAIT_RECEIVE,
            .key = receive->key,
            .user = caller->user,
            .peer = receive->peer ? receive->peer->name : route_name,
            .phase = receive_phase(receive),
            .site = &receive->site,
            .waited = time - receive->since,
            .time_left = receive->timer.fire
                             ? MAX(receive->deadline, timer_time(&receive->timer)) - time
                             : 0,
            .peer_boot = receive->asked_boot,
            .id = receive->id,
            .is_blocking = caller_awaited_receive(rv, caller) == receive,
        };
        if (!mode_takes_prefix(receive->options.mode) && !visit(argument, &item))
            break;
        left--;
    }
    for (node = ordered_first(&caller->promises); node; node = ordered_next(node)) {
        const struct rule *promise = promise_in_caller(node);
        struct listed_wait item = {
            .kind = WAIT_PROMISE,
            .key = name_key(promise->name, promise->node.major),
            .user = caller->user,
            .site = &promise->site,
            .waited = time - promise->since,
        };
        if (!visit(argument, &item))
            break;
        left--;
    }
    return left;
}

uint64_t rendezvous_visit_serves(struct rendezvous *rv, const struct account *reader,
                                 wait_visitor *visit, void *argument)
{
    int64_t time = now(rv);
    uint64_t left = reader ? reader->parked_requests : rv->counters->parked_requests;
    size_t searched = 0;
    struct rv_peer *peer;
    LIST_FOREACH (peer, &rv->peers, link_in_all) {
        struct ordered_node *node = ordered_first(&peer->serves);
        for (; node; node = ordered_next(node)) {
            const struct serve *serve = serve_in_peer(node);
            if (++searched > SERVES_SEARCHED)
                return left;
            if (reader && reader != serve->account)
                continue;
            if ((serve->state == SERVE_PARKED || serve->state == SERVE_MATCHED) &&
                !visit(argument, &(struct listed_wait){
                                     .kind = WAIT_SERVE,
                                     .key = name_key(serve->name, serve->step),
                                     .user = account_name(serve->account),
                                     .peer = peer->name,
                                     .phase = serve_phase(serve),
                                     .waited = time - serve->since,
                                     .peer_boot = peer->boot,
                                     .id = serve_id(serve),
                                     .suspect = serve_suspect(serve),
                                 }))
                return left;
            left--;
        }
    }
    return 0;
}
