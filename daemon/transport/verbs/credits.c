#include "daemon/transport/verbs/credits.h"

bool batch_add(struct batch *batch, uint32_t receives, uint32_t slots)
{
    batch->receives++;
    batch->slots += slots;
    return 2 * batch->receives >= receives - ACKS_IN_FLIGHT_MAX || 2 * batch->slots >= RING_SLOTS;
}

void credits_take(struct credits *credits, uint32_t slots)
{
    AUDIT(credits_has_receive(credits) && slots <= credits_free_slots(credits));
    credits->taken.receives++;
    credits->taken.slots += slots;
    if (batch_add(&credits->open, credits->peer_receives, slots)) {
        AUDIT(credits->full_count < ACKS_IN_FLIGHT_MAX);
        credits->full[credits->full_count++] = credits->open;
        credits->open = (struct batch){0};
    }
}

bool credits_return(struct credits *credits)
{
    if (!credits->full_count)
        return false;
    credits->taken.receives -= credits->full[0].receives;
    credits->taken.slots -= credits->full[0].slots;
    memmove(credits->full, credits->full + 1, --credits->full_count * sizeof(struct batch));
    return true;
}
