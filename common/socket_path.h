/* Where a daemon listens by default, and where clients look for one.
 *
 * A user's own daemon is at $XDG_RUNTIME_DIR/tensord/tensord.sock, or where that variable names no
 * private folder of the user's, at /tmp/tensord-UID/tensord.sock. A login shell and a batch job
 * differ in that variable, so a daemon in the first place leaves a symbolic link to its socket in
 * the second, and clients try both. A folder that someone else made is never used. */
#pragma once

#include "common/error.h"

#define SOCKET_PATH_SYSTEM "/run/tensord/tensord.sock"
#define SOCKET_PATH_SIZE 108

struct socket_path {
    char text[SOCKET_PATH_SIZE];
};

/* Fails for an empty path, and for one that no socket can have. */
bool socket_path_set(struct socket_path *path, const char *text, struct error *error);

/* A daemon's default: TENSORD_SOCKET if set, else the user's own (root's too: the system's is used
 * only where it is configured). With `create`, makes the user's private folder and the link. */
bool socket_path_default(struct socket_path *path, bool create, struct error *error);

/* Removes that link, unless a daemon answers there. */
void socket_path_remove_dead_link(void);

/* Makes a folder that only this user can enter. One that is there must be the user's alone. */
bool socket_path_make_folder(const char *folder, struct error *error);

/* Connects to `wanted`; if that is NULL or empty, to TENSORD_SOCKET; if that is unset, to the first
 * that answers of the user's own and the system's. Returns a blocking, close-on-exec socket and
 * fills `path`, or returns -1. Waits at most `timeout` for a daemon whose backlog is full. */
int socket_path_connect(const char *wanted, int64_t timeout, struct socket_path *path,
                        struct error *error);
