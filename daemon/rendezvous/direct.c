#include "daemon/rendezvous/direct.h"

bool direct_may_work(const struct rv_peer *peer, bool needs_checksum, struct obstacle *obstacle)
{
    if (peer_is_self(peer)) {
        obstacle->reason = STAGED_SAME_HOST;
        return error_set(&obstacle->why, STATUS_OK, "both ends are on this host");
    }
    if (strcmp(peer->transport, "rdma") != 0) {
        obstacle->reason = STAGED_TCP;
        return error_set(&obstacle->why, STATUS_OK, "the link to %s is over TCP", peer->name);
    }
    obstacle->reason = STAGED_CHECKSUM;
    return !needs_checksum ||
           error_set(&obstacle->why, STATUS_OK, "the daemon has to compute a checksum");
}

struct obstacle obstacle_of_refusal(const struct error *refusal)
{
    enum staged_reason reason = refusal->status == REFUSED_FOR_TCP       ? STAGED_TCP
                                : refusal->status == REFUSED_FOR_NO_RAIL ? STAGED_NO_RAIL
                                                                         : STAGED_REGISTRATION;
    return (struct obstacle){reason, *refusal};
}

bool direct_give_way(struct rendezvous *rv, const struct obstacle *obstacle, struct error *error)
{
    if (rv->settings->gpu.direct == GPU_DIRECT_REQUIRED)
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "%s has gpu.direct = required, but this GPU memory would be staged: %s",
                         rv->settings->name, obstacle->why.message);
    rv->io->staged(rv->host, obstacle->reason, obstacle->why.message);
    return true;
}
