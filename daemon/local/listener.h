/* The listening Unix socket and its file. */
#pragma once

#include "common/error.h"
#include "daemon/context.h"

struct listener;

/* Takes the accepted socket. False: accept no more until the loop has turned. */
typedef bool listener_accepted(void *argument, int fd);

/* Takes `inherited_fd`, or if that is -1, makes the socket that the settings name. */
struct listener *listener_new(struct context *context, int inherited_fd,
                              listener_accepted *accepted, void *argument, struct error *error);

int listener_fd(const struct listener *listener);

/* Clients that connect meanwhile wait in the socket's backlog. Accepts NULL. */
void listener_set_paused(struct listener *listener, bool is_paused);

/* Removes the file unless a socket unit made it. Accepts NULL. */
void listener_free(struct listener *listener);
