#include "common/peer_features.h"

const char *peer_feature_name(uint64_t feature)
{
#define X(name, bit, text)              \
    if (feature == PEER_FEATURE_##name) \
        return text;
    PEER_FEATURE_LIST(X)
#undef X
    return NULL;
}

bool peer_feature_check(uint64_t features, uint64_t wanted, const char *peer_name,
                        struct error *error)
{
    uint64_t missing = wanted & ~features;
    if (!missing)
        return true;
    const char *first = peer_feature_name(missing & -missing);
    return error_set(error, STATUS_UNIMPLEMENTED,
                     "%s lacks the feature \"%s\": upgrade tensord on that host", peer_name,
                     first ? first : "unknown");
}
