/* An address that receives ask for, and the receives that wait on it. link.h has the public half.
 */
#pragma once

#include "daemon/rendezvous/core.h"

/* A route that is in use counts against one user's share of limits.peers. */
bool route_check_share(const struct rv_route *route, const struct account *account,
                       struct error *error);
void route_add(struct rv_route *route, struct receive *receive);
void route_remove(struct receive *receive);

void route_unbind_peer(struct rv_route *route);

/* `why` is NULL if nothing is wrong. */
void route_set_trouble(struct rv_route *route, const struct error *why);

/* Its peer has a link, so its receives may ask. */
void route_proceed(struct rv_route *route);
void route_proceed_later(struct rv_route *route);
