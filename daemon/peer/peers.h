/* Finding, authenticating and watching other daemons. Loop thread only. */
#pragma once

#include "common/byte_queue.h"
#include "common/cluster_key.h"
#include "daemon/context.h"
#include "daemon/rendezvous/link.h"

#include <jansson.h>

struct peers;
struct rdma;

/* Loads the cluster key and listens. With transport = rdma, it fails if no device is usable. */
struct peers *peers_new(struct context *context, struct rendezvous *rv, struct error *error);

/* The address that others dial, with the port really bound. */
const char *peers_address(const struct peers *peers);

struct rdma *peers_rdma(const struct peers *peers);

/* The route to a name from [peers], host[:port], [v6]:port, or "local" (as is an empty text).
 * It stays valid until the loop runs again, and after that while a receive uses it. A link is made
 * if there is none. Nothing calls into rendezvous but for making and binding this route. */
struct rv_route *peers_route(struct peers *peers, struct bytes peer, struct error *error);

/* Takes the reference to `answer`, which is NULL if there is an error. */
typedef void peers_answer(void *argument, json_t *answer, const struct error *error);

/* Each calls `done` once, never before it returns, and by `timeout` or peers_stop at the latest.
 * Ping gives {"peer", "name", "transport", "round_trip_us"}. Doctor gives {"checks": [{"check",
 * "ok", "detail", "remedy"}]}, about this host, and about the path to `peer` unless it is empty. */
bool peers_ping(struct peers *peers, struct bytes peer, int64_t timeout, peers_answer *done,
                void *argument, struct error *error);
bool peers_doctor(struct peers *peers, struct bytes peer, int64_t timeout, peers_answer *done,
                  void *argument, struct error *error);

/* Sets "key" (the identity of the one that dials), "key_count", "ports" (rdma_ports) and "peers":
 * [{"name", "address", "state", "transport", "encrypted", "fallback_reason", "error", "rails",
 * "sent_bytes", "received_bytes", "release", "features"}]. A state is "idle", "connecting", "up" or
 * "down". A peer from [peers] is there even if it was never used. */
void peers_describe(struct peers *peers, json_t *status);

/* The first half of a reload: takes what key_file_load gave. */
void peers_set_keys(struct peers *peers, const struct cluster_keys *keys);

/* The second half, once the context has the new settings. No link is dropped. */
void peers_reload(struct peers *peers);

/* Stops listening and dialling, flushes, closes every link, and fails every waiting receive.
 * peers_route fails from then on. Run the loop until peers_are_stopped. */
void peers_stop(struct peers *peers);
bool peers_are_stopped(const struct peers *peers);

/* An upgrade. A pause closes every link, the local one too, so that no receive fails at either end.
 * Nothing is dialled and no lease ends, and daemons that dial wait at the open port. Ask
 * peers_are_paused from a timer, since no event marks that moment. */
void peers_pause(struct peers *peers);
bool peers_are_paused(const struct peers *peers);
void peers_resume(struct peers *peers);

/* Appends what peers_take_over needs. That may hold a key, and names the descriptor of
 * peers_listener_fd, which the caller keeps open across the exec. */
bool peers_save(struct peers *peers, struct byte_queue *output, struct error *error);
int peers_listener_fd(const struct peers *peers);

/* Whether this binary can read what another saved. */
bool peers_check_saved(struct bytes input, struct error *error);

/* As peers_new, with the saved port, peers and routes. Only the local link is up. The context must
 * have the old boot identity. */
struct peers *peers_take_over(struct context *context, struct rendezvous *rv, struct bytes input,
                              struct error *error);

/* The peer with this boot identity, which may be this daemon's; or NULL. */
struct rv_peer *peers_find(struct peers *peers, uint64_t boot);

/* Once stopped, with every receive ended and every memory gone. Accepts NULL. */
void peers_free(struct peers *peers);
