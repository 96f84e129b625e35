#include "daemon/rendezvous/inspect.h"

#include "daemon/rendezvous/access.h"
#include "daemon/rendezvous/receive.h"
#include "daemon/rendezvous/serve.h"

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
    };
}

static struct listed_key list_rule(const struct rule *rule, int64_t time)
{
    return (struct listed_key){
        .key = name_key(rule->name, rule->node.major),
        .site = &rule->site,
        .time_left = timer_time(&rule->timer) - time,
        .is_prefix = rule->kind != RULE_FAILURE,
        .status = rule->verdict->status,
        .message = rule->verdict->message,
    };
}

static bool visit_name(struct name *name, int64_t first_step, int64_t time, key_visitor *visit,
                       void *argument)
{
    struct ordered_node *publication = ordered_at_or_after(&name->publications, first_step, 0);
    struct ordered_node *rule = ordered_at_or_after(&name->rules, first_step, 0);
    while (publication || rule) {
        bool is_rule = rule && (!publication || rule->major < publication->major);
        struct ordered_node **cursor = is_rule ? &rule : &publication;
        if (!is_rule || rule_of(rule)->verdict) {
            struct listed_key item = is_rule ? list_rule(rule_of(rule), time)
                                             : list_publication(publication_of(publication), time);
            if (!visit(argument, &item))
                return false;
        }
        *cursor = ordered_next(*cursor);
    }
    return true;
}

bool rendezvous_list(struct rendezvous *rv, const struct call *call, const struct tensor_key *after,
                     key_visitor *visit, void *argument, struct error *error)
{
    struct tensor_key prefix;
    if (!call_admit(rv->settings, call, true, &prefix, error))
        return false;
    struct tensor_key start = {prefix.space, after ? after->name : prefix.name, 0};
    int64_t time = now(rv);
    struct name *name = name_at_or_after(rv, &start);
    for (; name && name_is_under(name, &prefix); name = name_next(name)) {
        bool resumes = after && bytes_equal(name->text, after->name);
        if (resumes && after->step == INT64_MAX)
            continue;
        if (!visit_name(name, resumes ? after->step + 1 : INT64_MIN, time, visit, argument))
            break;
    }
    return true;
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

void rendezvous_visit_caller(struct rendezvous *rv, struct caller *caller, wait_visitor *visit,
                             void *argument)
{
    int64_t time = now(rv);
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
            .time_left = receive->timer.fire ? timer_time(&receive->timer) - time : 0,
        };
        visit(argument, &item);
    }
    for (node = ordered_first(&caller->promises); node; node = ordered_next(node)) {
        const struct rule *promise = ORDERED_OWNER(node, struct rule, in_caller);
        struct listed_wait item = {
            .kind = WAIT_PROMISE,
            .key = name_key(promise->name, promise->node.major),
            .user = caller->user,
            .site = &promise->site,
            .waited = time - promise->since,
        };
        visit(argument, &item);
    }
}

void rendezvous_visit_serves(struct rendezvous *rv, wait_visitor *visit, void *argument)
{
    int64_t time = now(rv);
    struct rv_peer *peer;
    LIST_FOREACH (peer, &rv->peers, link_in_all) {
        struct ordered_node *node = ordered_first(&peer->serves);
        for (; node; node = ordered_next(node)) {
            const struct serve *serve = serve_in_peer(node);
            if (serve->state != SERVE_PARKED && serve->state != SERVE_MATCHED)
                continue;
            struct listed_wait item = {
                .kind = WAIT_SERVE,
                .key = name_key(serve->name, serve->step),
                .user = serve->user,
                .peer = peer->name,
                .phase = serve_phase(serve),
                .waited = time - serve->since,
            };
            visit(argument, &item);
        }
    }
}
