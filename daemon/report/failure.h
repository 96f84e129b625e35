/* The facts of one failed transfer. Everything in it is borrowed. */
#pragma once

#include "common/tensor.h"

/* What a call stack was doing. */
enum stack_role {
    ROLE_REQUESTED,
    ROLE_FAILED,
    ROLE_PUBLISHED,
    ROLE_PROMISED,
};

struct failure {
    enum status status;
    struct bytes message;
    struct bytes peer_view; /* what the other side knows; may be empty */
    struct tensor_key key;
    const struct tensor_meta *meta; /* NULL if unknown */
    const char *source;             /* host names; either is NULL if there was none */
    const char *destination;
    const char *transport; /* NULL if no link was up */
    const char *phase;     /* a constant, such as "waiting for the publish" */
    int64_t waited;
    bool is_plain_answer; /* such as "not there yet": only the caller gets a report */
    /* These two users may read the report. Either may be empty. */
    struct bytes reader;
    struct bytes producer;
    /* Encoded CallStack messages, possibly empty, or damaged if a peer sent them. */
    struct bytes reader_stack;
    struct bytes producer_stack;
};
