/* Posted work. Soft-RoCE reads a source inside the call that posts it, and an adapter some time
 * later. So the layer holds some work back, which also lets other queue pairs overtake it. */
#pragma once

#include "tests/lab/strict/queue_pair.h"

#define MESSAGE_MAX GIB

int wire_post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused);
int wire_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused);

/* The rest need the lock. */

/* Frees the entries up to a polled completion, and gives that the program's numbers again. Returns
 * false if its queue pair was destroyed or reset: providers drop such completions. */
bool wire_retire(struct completion_queue *completions, struct ibv_wc *entry);

/* Gives what is held to Soft-RoCE, and returns its errno. */
int wire_release(struct strict_pair *pair);
void wire_discard(struct strict_pair *pair);
