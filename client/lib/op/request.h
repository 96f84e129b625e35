/* An operation's dealings with the daemon: sending its request, hearing the answers, ending early,
 * and losing the connection. All of these need the client's lock, and keep it. */
#pragma once

#include "client/lib/op/client.h"

/* For connection_init. */
void request_on_event(struct connection *connection, const Pb__Event *event);
void request_on_loss(struct connection *connection, uint64_t epoch, enum connection_loss loss);

/* Connects if it must, unless the client is too far closed for this operation. */
bool request_connect(tensord_op *op, struct error *error);

/* Gives the request an id, and queues it on the present connection. */
bool request_queue(tensord_op *op, Pb__Request *request, int fd, struct error *error);

/* The same with the key and site, after connecting and announcing the site and the layout. */
bool request_send(tensord_op *op, Pb__Request *request, struct error *error);

/* Starts to attach a region. The caller lets go of the operation, whose result counts the clients
 * that were asked to make room. */
tensord_op *request_attach(struct region *region, struct error *error);

/* Attaches those of a layout's regions that the present connection lacks. */
bool request_announce(const struct layout *layout, struct error *error);

/* Ends it some time after `timeout`, where 0 is the daemon's default, if the daemon is frozen. */
void request_watch_deadline(tensord_op *op, uint64_t timeout);

/* Ends it as `done` says. */
void request_conclude(tensord_op *op, const Pb__Done *done);

/* Asks that a receive or a flow end now. */
void request_cancel(tensord_op *op, enum status code, const char *why);

/* Cancels it, and breaks its promise or gives back its share. `how` completes "the reader". */
void request_give_up(tensord_op *op, const char *how);

/* The same for every operation. */
void requests_give_up(tensord_client *client, const char *how);
