/* Who is at the other end of a Unix socket. */
#pragma once

#include "common/error.h"
#include "common/tensor.h"

#include <sys/socket.h>

struct client_identity {
    struct ucred credentials;
    char user[TENSOR_SPACE_MAX + 1]; /* "uid:1234" for a user without a usable name */
    char *groups;                    /* names or "gid:1234", with commas; the holder frees it */
    gid_t *group_ids;
    size_t group_count;
};

/* Reads the socket's credentials. It does not block. */
bool identity_read(struct client_identity *identity, int fd, struct error *error);

/* Finds the names. It may ask a directory server, so it belongs on a worker. */
void identity_look_up(struct client_identity *identity);

void identity_free(struct client_identity *identity);
