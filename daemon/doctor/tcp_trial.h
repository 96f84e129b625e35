/* Measures a TCP link with a few bursts, which need nothing at the other end but its daemon. */
#pragma once

#include "daemon/peer/internal.h"

struct tcp_trial;

/* Appends its checks and calls `done` on a later turn, by when the trial is gone. The route must
 * have a working link. NULL without memory. */
struct tcp_trial *tcp_trial_start(struct route *route, json_t *checks, void (*done)(void *owner),
                                  void *owner);

/* Accepts NULL. */
void tcp_trial_cancel(struct tcp_trial *trial);
