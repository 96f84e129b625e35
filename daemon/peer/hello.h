/* What daemons tell each other when they meet, and what follows from it. No I/O. */
#pragma once

#include "common/address.h"
#include "common/peer_features.h"
#include "daemon/context.h"
#include "daemon/peer/tls.h"
#include "proto/hello.pb-c.h"

#define PEER_NAME_MAX 255

struct hello {
    uint64_t boot;
    uint64_t features;
    char release[32];
    struct key_name key; /* the one that it dials with; empty if it did not say */
    char name[PEER_NAME_MAX + 1];
    struct address_text address;
    enum transport_choice transport;
    bool encrypt;
    unsigned streams;
};

struct hello hello_of_daemon(const struct context *context, const char *address,
                             struct key_name key);

/* The message borrows from `hello`. */
Pb__Hello hello_to_message(const struct hello *hello);

/* Refuses a daemon that this one cannot talk to. */
bool hello_from_message(const Pb__Hello *message, struct hello *hello, struct error *error);

/* The same for whatever came in answer to this daemon's hello. */
bool hello_from_answer(const Pb__Control *answer, struct hello *hello, struct error *error);

/* One end of a link, for choosing its transport. */
struct link_end {
    const struct hello *hello;
    struct bytes no_rdma; /* why it cannot try RDMA now, or empty */
};

struct terms {
    bool uses_rdma;
    bool may_fall_back;
    bool encrypt;
    unsigned streams;
    char fallback_reason[512]; /* empty unless this end has `auto` and gets TCP */
};

/* Both ends come to the same terms. Fails if one insists on RDMA and cannot have it. */
bool hello_agree(struct link_end ours, struct link_end theirs, struct terms *terms,
                 struct error *error);

/* The cause that a Goodbye gives. */
void goodbye_to_error(const Pb__Goodbye *goodbye, struct error *error);
