/* Asking any daemon about its table: for news of a name, or for a page of keys. These need the
 * client's lock. */
#pragma once

#include "client/lib/op/op.h"
#include "proto/insight.pb-c.h"
#include "proto/watch.pb-c.h"

struct watch_options {
    TENSORD_COMMON_OPTIONS;
    const Pb__Watch *question;
};

/* For flows. It has no deadline. The result's user data is a News, from the daemon at key.boot. */
extern const struct op_type watch_type;

/* UNIMPLEMENTED if this host's daemon is too old for `what`. It connects first. */
bool watch_require(tensord_op *op, const char *what, struct error *error);

/* Whether the query is one of insight.proto's. A trace's argument is its number and its duration in
 * nanoseconds, and its result's user data a TracePage; tensord_files.h has the calls to use. */
bool watch_read_ask(const struct tensord_query_options *options, Pb__Ask *ask);
bool watch_ask(tensord_op *op, const struct tensord_query_options *options, const Pb__Ask *ask,
               struct error *error);

/* Sends the request of a query that lists a peer's keys. Done.user_data will have the JSON. */
bool watch_ask_for_page(tensord_op *op, const struct tensord_query_options *options,
                        struct error *error);
