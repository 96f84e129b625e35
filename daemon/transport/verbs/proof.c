/* On each rail, a queue pair that is connected to itself writes between the dma-buf and its area.
 */
#include "daemon/transport/verbs/proof.h"

#include "common/gpu_proof.h"
#include "common/text.h"
#include "daemon/report/log.h"
#include "daemon/transport/verbs/gpu_rails.h"
#include "daemon/transport/verbs/pin.h"
#include "daemon/transport/verbs/queue_pair.h"

#include <errno.h>
#include <stdlib.h>
#include <time.h>

#define POLL_PAUSE (100 * MICROSECOND)

static_assert(RAILS_MAX < GPU_PROOF_SLOTS, "each rail has a slot");

struct proof {
    struct job job;
    struct memory *memory;
    uint64_t seed;
    struct rdma_settings settings; /* without its lists */
    int64_t patience;
    struct gpu_rails rails;
    proof_done *done;
    void *argument;

    rail_set passed;
    struct error failure; /* the latest */
};

static bool connect_to_itself(const struct proof *proof, const struct gpu_rail *item,
                              struct queue_pair *pair, struct error *error)
{
    struct endpoint self = {&item->rail, &item->rail.addresses[0]};
    *pair = (struct queue_pair){
        .device = item->device,
        .port = item->rail.port,
        .pkey_index = item->rail.pkey_index,
        .sends = 2,
        .area_size = GPU_PROOF_SLOT_BYTES,
        .local.receives = 1,
        .route = rail_route(self, self, &proof->settings),
        .mtu = item->rail.mtu,
        .timeout = (uint8_t)proof->settings.timeout,
        .retry_count = (uint8_t)proof->settings.retry_count,
    };
    if (!queue_pair_create(pair, error))
        return false;
    pair->remote = pair->local;
    /* A binding in between would give both lanes of a path the same port of a bond. */
    pthread_mutex_lock(&item->device->binding);
    bool is_bound = queue_pair_bind(pair, error);
    pthread_mutex_unlock(&item->device->binding);
    return is_bound && queue_pair_connect(pair, error);
}

/* From the start of one registration to a slot of the other. */
static bool write_slot(const struct proof *proof, const struct queue_pair *pair,
                       const struct ibv_mr *from, const struct ibv_mr *to, uint64_t slot,
                       struct error *error)
{
    struct ibv_send_wr request = {
        .sg_list = &(struct ibv_sge){0, GPU_PROOF_SLOT_BYTES, from->lkey},
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {slot * GPU_PROOF_SLOT_BYTES, to->rkey},
    };
    struct ibv_send_wr *refused;
    int failure = ibv_post_send(pair->verbs, &request, &refused);
    if (failure)
        return error_set_errno(error, abs(failure), "cannot post a write");
    for (int64_t end = monotonic_now() + proof->patience; monotonic_now() < end;) {
        struct ibv_wc completion;
        if (ibv_poll_cq(pair->completions, 1, &completion) > 0)
            return completion.status == IBV_WC_SUCCESS ||
                   error_set(error, STATUS_UNAVAILABLE, "%s", ibv_wc_status_str(completion.status));
        nanosleep(&(struct timespec){.tv_nsec = POLL_PAUSE}, NULL);
    }
    return error_set(error, STATUS_UNAVAILABLE, "the write did not end within %s (timeouts.peer)",
                     text_of_duration(proof->patience).text);
}

static bool exchange_patterns(const struct proof *proof, const struct queue_pair *pair,
                              const struct ibv_mr *gpu, struct error *error)
{
    uint64_t slot = 1 + (uint64_t)__builtin_popcount(proof->passed);
    uint64_t *words = (uint64_t *)pair->area;
    if (!write_slot(proof, pair, gpu, pair->registration, 0, error))
        return error_prefix(error, "sending from the GPU");
    for (uint64_t i = 0; i < GPU_PROOF_SLOT_WORDS; i++) {
        if (words[i] != gpu_proof_word(proof->seed, 0, i))
            return error_set(error, STATUS_DATA_LOSS, "it read wrong bytes from the GPU");
        words[i] = gpu_proof_word(proof->seed, slot, i);
    }
    return write_slot(proof, pair, pair->registration, gpu, slot, error) ||
           error_prefix(error, "writing to the GPU");
}

static bool prove_rail(const struct proof *proof, const struct gpu_rail *item, struct error *error)
{
    struct ibv_mr *gpu = ibv_reg_dmabuf_mr(item->device->domain, 0, GPU_PROOF_BYTES, 0,
                                           proof->memory->fd, pin_access(&proof->settings));
    if (!gpu)
        return error_set_errno(error, errno, "cannot register a dma-buf");
    struct queue_pair pair;
    bool has_passed =
        connect_to_itself(proof, item, &pair, error) && exchange_patterns(proof, &pair, gpu, error);
    queue_pair_stop(&pair);
    queue_pair_destroy(&pair);
    ibv_dereg_mr(gpu);
    return has_passed;
}

static void run(struct job *job)
{
    struct proof *proof = CONTAINER_OF(job, struct proof, job);
    const struct pci_address *address = &proof->memory->gpu->address;
    rail_set nearest = gpu_rails_nearest(&proof->rails, PCI_FOLDER, address).rails;
    if (!nearest)
        error_set(&proof->failure, STATUS_FAILED_PRECONDITION, "%s",
                  proof->rails.count ? "only the CPU joins the GPU to the adapters in use"
                                     : "the daemon uses no RDMA port");
    for (; nearest; nearest &= nearest - 1) {
        const struct gpu_rail *item = &proof->rails.items[first_rail(nearest)];
        if (prove_rail(proof, item, &proof->failure))
            proof->passed |= RAIL_BIT(first_rail(nearest));
        else
            error_prefix(&proof->failure, "%s", rail_name(&item->rail).text);
    }
}

static void finish(struct job *job)
{
    struct proof *proof = CONTAINER_OF(job, struct proof, job);
    struct gpu *gpu = proof->memory->gpu;
    gpu->is_proving = false;
    gpu->proven_count = 0;
    for (rail_set left = proof->passed; left; left &= left - 1)
        gpu->proven[gpu->proven_count++] = rail_name(&proof->rails.items[first_rail(left)].rail);
    /* The client reports a proof that has failed altogether. */
    if (proof->passed && strcmp(gpu->failure, proof->failure.message) != 0 &&
        *proof->failure.message)
        log_warning("GPU %s goes without an adapter: %s", gpu->address.text,
                    proof->failure.message);
    gpu_note_failure(gpu, proof->failure.message);
    proof->done(proof->argument, gpu->proven_count, proof->passed ? NULL : &proof->failure);
    gpu_rails_release(&proof->rails);
    memory_unref(proof->memory);
    free(proof);
}

bool proof_start(struct rdma *rdma, struct memory *memory, uint64_t seed, proof_done *done,
                 void *argument, struct error *error)
{
    if (!memory->gpu || memory->size < GPU_PROOF_BYTES)
        return error_set(error, STATUS_INVALID_ARGUMENT, "a proof needs a dma-buf of %s",
                         text_of_size(GPU_PROOF_BYTES).text);
    if (memory->gpu->is_proving)
        return error_set(error, STATUS_ABORTED, "another proof of that GPU is under way");
    struct proof *proof = malloc(sizeof(*proof));
    if (!proof)
        return error_no_memory(error);
    const struct settings *settings = memory->context->settings;
    *proof = (struct proof){
        .job = {.run = run, .finish = finish},
        .memory = memory_ref(memory),
        .seed = seed,
        .settings = settings->rdma,
        .patience = settings->timeouts.peer,
        .done = done,
        .argument = argument,
    };
    gpu_rails_take(&proof->rails, rdma);
    memory->gpu->is_proving = true;
    workers_submit(memory->context->workers, QUEUE_GUESS, &proof->job);
    return true;
}
