#include "client/lib/op/direct.h"

#include "client/lib/op/exports.h"
#include "client/lib/op/proof.h"
#include "client/lib/op/staging.h"

/* Takes over `block`. */
static void replace_block(struct segment *segment, tensord_block *block)
{
    block_unref(segment->block);
    segment->block = block;
}

static bool stays_in_gpu(const struct segment *segment)
{
    return segment->gpu && segment->block;
}

static bool export_segment(tensord_op *op, struct segment *segment, Pb__GpuNote__Reason *reason,
                           struct error *why_not)
{
    struct gpu *gpu = segment->gpu;
    struct span span;
    *reason = PB__GPU_NOTE__REASON__NO_SUPPORT;
    if (!gpu->device.can_export)
        return error_set(why_not, STATUS_UNIMPLEMENTED,
                         "GPU %s cannot export a dma-buf, which needs NVIDIA's open kernel module",
                         gpu->device.pci_address);
    if (!proof_holds(op, gpu, why_not)) {
        *reason = PB__GPU_NOTE__REASON__FAILED_PROOF;
        return false;
    }
    /* The daemon's offsets begin where index 0 would be. */
    uintptr_t low = (uintptr_t)segment->range.base + segment->range.offset;
    tensord_block *block = span_of(&segment->range, &span, why_not)
                               ? exports_get(op->client, gpu, low, span.high, why_not)
                               : NULL;
    if (block)
        replace_block(segment, block);
    return block;
}

bool direct_export(tensord_op *op, struct error *error)
{
    struct layout *layout = &op->layout;
    Pb__Welcome__GpuDirect setting = op->client->connection.gpu_direct;
    if (!layout->leaves_gpu || setting == PB__WELCOME__GPU_DIRECT__NO)
        return true;
    for (struct segment *segment = layout->segments; segment < layout->segments + layout->count;
         segment++) {
        Pb__GpuNote__Reason reason;
        struct error why_not;
        if (!stays_in_gpu(segment) || export_segment(op, segment, &reason, &why_not))
            continue;
        /* They may have taken the descriptors that staging needs. */
        for (struct segment *earlier = layout->segments; earlier < segment; earlier++)
            if (stays_in_gpu(earlier))
                replace_block(earlier, block_ref(&op->client->memory.on_gpu.whole));
        if (setting == PB__WELCOME__GPU_DIRECT__REQUIRED)
            return error_set(error, STATUS_FAILED_PRECONDITION, "gpu.direct is required, but %s",
                             why_not.message);
        staging_tell_daemon(op->client, reason, segment->gpu, why_not.message);
        return true;
    }
    layout->is_exported = true;
    return true;
}

void direct_inherit(tensord_op *op)
{
    struct layout *layout = &op->layout;
    const struct layout *exported = &op->parent->layout;
    AUDIT(exported->is_exported && exported->count == layout->count);
    for (size_t i = 0; i < layout->count; i++)
        if (stays_in_gpu(&layout->segments[i]))
            replace_block(&layout->segments[i], block_ref(exported->segments[i].block));
    layout->is_exported = true;
}

bool direct_flush(tensord_op *op, struct error *error)
{
    const struct layout *layout = &op->layout;
    const struct gpu *flushed = NULL;
    bool ok = true;
    client_unlock(op->client);
    for (size_t i = 0; ok && i < layout->count; i++) {
        const struct gpu *gpu = layout->segments[i].gpu;
        if (gpu && gpu != flushed)
            ok = proof_flush(flushed = gpu, error);
    }
    client_relock(op->client);
    return ok;
}
