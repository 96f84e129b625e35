/* What a daemon can do, as it tells a peer in its hello. Unknown bits are ignored.
 *
 * Release 0.1.0 ignores a field that it does not know, and fails the link at a message type or a
 * mode that it does not know. So every addition to the protocol gets a bit, and is sent only over a
 * link whose hello had that bit. Without it, fall back or use peer_feature_check. */
#pragma once

#include "common/error.h"

/* X(NAME, bit, "name in status") */
#define PEER_FEATURE_LIST(X)                                                \
    X(TRAILERS, 0, "trailers")                                              \
    X(SETTLE, 1, "settle")                                                  \
    X(PING, 2, "ping")                                                      \
    X(INSIGHT, 29, "insight") /* long stacks, INQUIRY, HINT and MODE_ASK */ \
    X(TCP_PATH, 4, "tcp path")                                              \
    X(STAGING, 5, "staging") /* Notice.wants_staging */                     \
    X(WATCH, 30, "watch")                                                   \
    X(UPGRADE, 3, "upgrade") /* understands a Goodbye with UPGRADING */

enum peer_feature {
#define X(name, bit, text) PEER_FEATURE_##name = 1 << (bit),
    PEER_FEATURE_LIST(X)
#undef X
#define X(name, bit, text) | PEER_FEATURE_##name
    PEER_FEATURES_KNOWN = 0 PEER_FEATURE_LIST(X),
#undef X
    /* There is no link without these, which every release has. */
    PEER_FEATURES_NEEDED = PEER_FEATURE_TRAILERS | PEER_FEATURE_SETTLE | PEER_FEATURE_PING,
};

/* NULL for anything but one known bit. */
const char *peer_feature_name(uint64_t feature);

/* Fails as UNIMPLEMENTED, and says what to upgrade, unless `features` has all of `wanted`. */
bool peer_feature_check(uint64_t features, uint64_t wanted, const char *peer_name,
                        struct error *error);
