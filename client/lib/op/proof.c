#include "client/lib/op/proof.h"

#include "client/lib/op/exports.h"
#include "client/lib/op/request.h"
#include "client/lib/op/staging.h"
#include "client/lib/op/wait.h"
#include "common/gpu_proof.h"

#include <inttypes.h>

#define RETRY_AFTER (60 * SECOND)

bool proof_flush(const struct gpu *gpu, struct error *error)
{
    int saved;
    if (!gpu->device.needs_flush)
        return true;
    if (!gpu_enter(gpu, &saved, error))
        return false;
    bool ok = gpu->driver->flush(error);
    gpu->driver->leave(saved);
    return ok;
}

static bool allocate_memory(tensord_client *client, struct gpu *gpu, struct error *error)
{
    uintptr_t memory = gpu->proof.memory;
    int saved;
    client_unlock(client);
    if (!memory && gpu_enter(gpu, &saved, error)) {
        if (!gpu->driver->allocate(GPU_PROOF_BYTES, &memory, error))
            memory = 0;
        gpu->driver->leave(saved);
    }
    client_relock(client);
    gpu->proof.memory = memory;
    return memory;
}

static bool copy(tensord_op *op, struct gpu *gpu, const tensord_block *block,
                 enum copy_direction direction, struct error *error)
{
    struct copier copier;
    staging_begin(op, &copier, block, direction);
    if (direction == OUT_OF_BLOCK || proof_flush(gpu, &copier.failure))
        copier_add(&copier, gpu, (uint8_t *)gpu->proof.memory, block->data, GPU_PROOF_BYTES);
    return staging_finish(op, &copier, error);
}

static bool await_answer(tensord_op *asked, struct error *error)
{
    tensord_client *client = asked->client;
    struct wait wait = {.is_over = wait_op_has_ended, .op = asked, .skips_tasks = true};
    do {
        if (connection_is_frozen(&client->connection))
            return error_set(error, STATUS_UNAVAILABLE, "tensord does not answer");
        connection_probe(&client->connection);
    } while (client_wait(client, &wait, CONNECTION_PATIENCE) != TENSORD_READY);
    return !asked->error || api_error_unwrap(asked->error, error);
}

/* Gives how many slots the adapters have written. */
static bool ask_daemon(tensord_client *client, struct gpu *gpu, uint64_t seed, uint64_t *slots,
                       struct error *error)
{
    static const struct op_type type = {.name = "prove"};
    uintptr_t memory = gpu->proof.memory;
    tensord_op *asked = op_new(client, &type, &(struct op_key){0}, error);
    bool ok =
        asked && (asked->block = exports_get(client, gpu, memory, memory + GPU_PROOF_BYTES, error));
    if (ok) {
        Pb__Prove prove = PB__PROVE__INIT;
        prove.region = asked->block->region->number;
        prove.seed = seed;
        ok = request_connect(asked, error) &&
             request_queue(asked, &REQUEST(PROVE, .prove = &prove), -1, error) &&
             await_answer(asked, error);
        *slots = asked->result.count;
    }
    op_unref(asked);
    return ok;
}

static bool check_slots(const uint64_t *words, uint64_t seed, uint64_t slots, struct error *error)
{
    if (!slots || slots >= GPU_PROOF_SLOTS)
        return error_set(error, STATUS_INTERNAL, "tensord has tried %" PRIu64 " adapters", slots);
    for (uint64_t slot = 1; slot <= slots; slot++)
        for (uint64_t i = 0; i < GPU_PROOF_SLOT_WORDS; i++)
            if (words[slot * GPU_PROOF_SLOT_WORDS + i] != gpu_proof_word(seed, slot, i))
                return error_set(error, STATUS_DATA_LOSS,
                                 "what adapter %" PRIu64 " of %" PRIu64 " wrote to it did not "
                                 "arrive: check ACS and the IOMMU",
                                 slot, slots);
    return true;
}

static bool prove(tensord_op *op, struct gpu *gpu, struct error *error)
{
    tensord_block *block = staging_allocate(op->client, GPU_PROOF_BYTES, error);
    if (!block)
        return false;
    uint64_t *words = memset(block->data, 0, GPU_PROOF_BYTES);
    uint64_t seed = random_number();
    uint64_t slots = 0;
    for (uint64_t i = 0; i < GPU_PROOF_SLOT_WORDS; i++)
        words[i] = gpu_proof_word(seed, 0, i);
    bool ok = allocate_memory(op->client, gpu, error) &&
              copy(op, gpu, block, OUT_OF_BLOCK, error) &&
              ask_daemon(op->client, gpu, seed, &slots, error) &&
              copy(op, gpu, block, INTO_BLOCK, error) && check_slots(words, seed, slots, error);
    block_unref(block);
    return ok || error_prefix(error, "GPU %s has not passed the test with its adapters",
                              gpu->device.pci_address);
}

static bool is_free_to_prove(const tensord_client *client, const struct wait *wait)
{
    (void)wait;
    return !client->is_proving;
}

bool proof_holds(tensord_op *op, struct gpu *gpu, struct error *why_not)
{
    tensord_client *client = op->client;
    struct gpu_proof *proof = &gpu->proof;
    if (client->is_proving)
        client_wait(client, &(struct wait){.is_over = is_free_to_prove, .skips_tasks = true},
                    TENSORD_FOREVER);
    if (proof->epoch != client->connection.epoch ||
        (proof->failure.status && monotonic_now() - proof->time > RETRY_AFTER)) {
        client->is_proving = true;
        proof->epoch = client->connection.epoch;
        if (prove(op, gpu, &proof->failure))
            proof->failure.status = STATUS_OK;
        proof->time = monotonic_now();
        client->is_proving = false;
    }
    if (proof->failure.status)
        *why_not = proof->failure;
    return !proof->failure.status;
}
