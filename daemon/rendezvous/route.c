#include "daemon/rendezvous/route.h"

#include "daemon/rendezvous/receive.h"

#include <stdlib.h>

bool route_check_share(const struct rv_route *route, const struct account *account,
                       struct error *error)
{
    const struct limit_settings *limits = &route->rv->settings->limits;
    struct limit_use use = {"peers", limits->peers + ROUTES_SURPLUS, route->rv->wanted_routes,
                            account->routes};
    return route->payer || route->peer || share_check(limits, use, error);
}

void route_add(struct rv_route *route, struct receive *receive)
{
    if (!route->payer) {
        route->payer = account_ref(receive->site.caller->account);
        route->payer->routes++;
        route->rv->wanted_routes++;
    }
    receive->route = route;
    TAILQ_INSERT_TAIL(&route->receives, receive, link_in_route);
}

void route_remove(struct receive *receive)
{
    struct rv_route *route = receive->route;
    if (route->next_receive == receive)
        route->next_receive = TAILQ_NEXT(receive, link_in_route);
    TAILQ_REMOVE(&route->receives, receive, link_in_route);
    receive->route = NULL;
    if (!TAILQ_EMPTY(&route->receives))
        return;
    route->rv->wanted_routes--;
    route->payer->routes--;
    account_unref(route->payer);
    route->payer = NULL;
}

void route_set_trouble(struct rv_route *route, const struct error *why)
{
    cause_unref(route->trouble);
    route->trouble = why ? cause_of_error(why) : NULL;
    route->last_to_give_up = 0;
}

static void give_up_if_due(struct rv_route *route, struct receive *receive)
{
    receive_catch_up(receive);
    if (receive->state != RECEIVE_UNSENT || receive->attempt.has_asked)
        return;
    struct cause *why = route->trouble;
    enum give_up who = route->who_gives_up;
    bool is_refused = who == GIVE_UP_ASKED || who == GIVE_UP_REFUSED;
    if (is_refused && (receive->asked_boot || receive->required_boot))
        receive_fail_with(receive, why->status, "%s has stopped, and its table is gone: %s",
                          route->name, why->message);
    else if (who == GIVE_UP_ALL || receive->fail_fast)
        receive_fail(receive, cause_ref(why));
    else if (who == GIVE_UP_REFUSED && !receive->waits_for_peer)
        receive_fail_with(receive, why->status,
                          "%s; if its daemon starts later, wait_for_peer (--wait-for-peer, "
                          "TENSORD_WAIT_FOR_PEER) keeps trying until the deadline",
                          why->message);
}

static bool step(struct rendezvous *rv, struct sweep *sweep)
{
    (void)rv;
    struct rv_route *route = CONTAINER_OF(sweep, struct rv_route, sweep);
    struct receive *receive = route->next_receive;
    if (!receive)
        return false;
    route->next_receive = TAILQ_NEXT(receive, link_in_route);
    if (receive->id <= route->last_to_give_up)
        give_up_if_due(route, receive);
    else
        receive_proceed(receive);
    return true;
}

static void restart_sweep(struct rv_route *route)
{
    route->next_receive = TAILQ_FIRST(&route->receives);
    sweep_run(route->rv, &route->sweep);
}

void route_proceed(struct rv_route *route)
{
    route_set_trouble(route, NULL);
    restart_sweep(route);
}

void route_proceed_later(struct rv_route *route)
{
    route->next_receive = TAILQ_FIRST(&route->receives);
    sweep_queue(route->rv, &route->sweep);
}

void rendezvous_route_failed(struct rv_route *route, const struct error *why, enum give_up who)
{
    bool is_unfinished = route->next_receive && route->last_to_give_up;
    route_set_trouble(route, why);
    route->who_gives_up = is_unfinished ? MAX(who, route->who_gives_up) : who;
    route->last_to_give_up = route->rv->last_receive;
    restart_sweep(route);
}

struct rv_route *rendezvous_route_new(struct rendezvous *rv, const char *name)
{
    struct rv_route *route = calloc(1, sizeof(*route) + strlen(name) + 1);
    if (route) {
        route->rv = rv;
        route->sweep.step = step;
        TAILQ_INIT(&route->receives);
        memcpy(route->name, name, strlen(name) + 1);
    }
    return route;
}

void route_unbind_peer(struct rv_route *route)
{
    if (route->peer)
        LIST_REMOVE(route, link_in_peer);
    route->peer = NULL;
}

void rendezvous_route_free(struct rv_route *route)
{
    AUDIT(!rendezvous_route_is_wanted(route));
    sweep_cancel(route->rv, &route->sweep);
    route_unbind_peer(route);
    route_set_trouble(route, NULL);
    free(route);
}

bool rendezvous_route_is_wanted(const struct rv_route *route)
{
    return !TAILQ_EMPTY(&route->receives);
}

void rendezvous_route_bind(struct rv_route *route, struct rv_peer *peer)
{
    if (route->peer == peer)
        return;
    route_unbind_peer(route);
    route->peer = peer;
    LIST_INSERT_HEAD(&peer->routes, route, link_in_peer);
    if (peer->io)
        route_proceed(route);
}
