/* Why a receive waits.
 *
 * A reader's daemon sends INQUIRY after ten seconds, and again shortly before the deadline. The
 * sender answers HINT with what it knows of the key. If it can tell which process owes the tensor,
 * and that one is blocked on a receive too, it passes the inquiry on. One that comes back to the
 * process where it began has found a deadlock. */
#pragma once

#include "daemon/rendezvous/receive.h"
#include "daemon/rendezvous/serve.h"

/* Sets its timer, for the next inquiry or else the deadline. */
void receive_set_deadline(struct receive *receive, int64_t deadline);

void inquiry_on_message(struct rv_peer *peer, const struct wire_message *message);
void inquiry_on_hint(struct rv_peer *peer, const struct wire_message *message);

/* What the reader's own daemon can add to the sender's account, as "; ..." or "". */
void inquiry_own_findings(const struct receive *receive, struct error *findings);

/* Whether the peer has left an inquiry unanswered for too long. */
bool peer_is_silent(const struct rv_peer *peer);

/* The receive for which a thread of the caller's is blocked now, or NULL. */
struct receive *caller_awaited_receive(struct rendezvous *rv, struct caller *caller);

/* The process that is to publish what a parked serve wants, or NULL if there is no telling: the one
 * that has promised it, else the last to publish the name, else the user's only one on this host.
 */
struct caller *serve_suspect(const struct serve *serve);
