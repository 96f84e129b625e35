/* The messages about a client's GPU memory. */
#include "daemon/transport/gpu.h"
#include "common/proto_convert.h"
#include "common/text.h"
#include "daemon/local/region.h"
#include "daemon/peer/peers.h"
#include "daemon/report/staged_notes.h"
#include "daemon/transport/verbs/proof.h"

#define GPUS_PER_CLIENT 64

static struct gpu *find_gpu(const struct client *client, const struct pci_address *address,
                            size_t *seen)
{
    struct gpu *gpu;
    *seen = 0;
    LIST_FOREACH (gpu, &client->gpus, in_client) {
        if (strcmp(gpu->address.text, address->text) == 0)
            break;
        ++*seen;
    }
    return gpu;
}

struct gpu *client_gpu(struct client *client, struct bytes address, struct error *error)
{
    struct pci_address parsed;
    if (!pci_address_parse(address, &parsed, error))
        return NULL;
    size_t count;
    struct gpu *gpu = find_gpu(client, &parsed, &count);
    if (gpu)
        return gpu;
    if (count == GPUS_PER_CLIENT)
        error_set(error, STATUS_RESOURCE_EXHAUSTED, "a client may name %d GPUs", GPUS_PER_CLIENT);
    else if ((gpu = gpu_new(client_context(client), &parsed)))
        LIST_INSERT_HEAD(&client->gpus, gpu, in_client);
    else
        error_no_memory(error);
    return gpu;
}

void client_free_gpus(struct client *client)
{
    struct gpu *gpu;
    struct gpu *next;
    LIST_FOREACH_SAFE (gpu, &client->gpus, in_client, next)
        gpu_free(gpu);
}

static void on_proved(void *argument, uint64_t slots, const struct error *error)
{
    struct pending_reply *pending = argument;
    Pb__Done done = PB__DONE__INIT;
    done.count = slots;
    if (error)
        client_reply(pending->client, pending->id, error);
    else
        client_reply_with(pending->client, pending->id, &done);
    pending_reply_free(pending);
}

bool client_prove(struct client *client, uint64_t id, const Pb__Prove *prove, struct error *error)
{
    const struct client_region *region = client_find_region(client, prove->region, error);
    struct pending_reply *pending = region ? pending_reply_new(client, id, NULL, error) : NULL;
    if (pending && proof_start(peers_rdma(client->local->services.peers), region->memory,
                               prove->seed, on_proved, pending, error))
        return true;
    pending_reply_free(pending);
    return false;
}

void local_on_fetch(struct caller *caller, uint64_t tag, uint64_t ticket,
                    const struct range_list *selection)
{
    struct client *client = client_of(caller);
    struct arena arena;
    arena_init(&arena, SIZE_MAX);
    Pb__Fetch fetch = PB__FETCH__INIT;
    fetch.ticket = ticket;
    if (selection && (fetch.selection = ranges_to_proto(selection, &arena)))
        fetch.n_selection = selection->count;
    client->has_lost_output |= selection && !fetch.selection;
    Pb__Event event = PB__EVENT__INIT;
    event.id = tag;
    event.kind_case = PB__EVENT__KIND_FETCH;
    event.fetch = &fetch;
    client_send(client, &event, true);
    arena_release(&arena);
}

static struct bytes text_of(ProtobufCBinaryData field)
{
    return utf8_cut(bytes_from_proto(field), ERROR_MESSAGE_SIZE);
}

void client_supply(struct client *client, const struct call *call, const Pb__Supply *supply)
{
    struct error error;
    struct range_list *ranges = NULL;
    if (supply->code)
        error_set(&error, status_of_failure(supply->code), "%.*s",
                  BYTES_FORMAT(text_of(supply->message)));
    else
        ranges = client_ranges(client, supply->ranges, supply->n_ranges, &error);
    rendezvous_supply(client->local->services.rv, call, supply->ticket, ranges,
                      ranges ? NULL : &error);
}

void client_note_gpu(struct client *client, const Pb__GpuNote *note)
{
    /* A later library may know more reasons. */
    enum staged_reason reason = (unsigned)note->reason <= STAGED_FAILED_PIN
                                    ? (enum staged_reason)note->reason
                                    : STAGED_NO_SUPPORT;
    struct error why;
    error_set(&why, STATUS_OK, "%.*s", BYTES_FORMAT(text_of(note->text)));
    struct pci_address address;
    bool names_gpu = pci_address_parse(bytes_from_proto(note->gpu), &address, &(struct error){0});
    if (names_gpu)
        error_prefix(&why, "GPU %s", address.text);
    staged_note(client_context(client), reason, why.message, &client->caller);

    /* Only the client can see that what an adapter wrote did not arrive. */
    struct gpu *gpu = names_gpu ? find_gpu(client, &address, &(size_t){0}) : NULL;
    if (gpu && gpu->proven_count && reason == STAGED_FAILED_PROOF) {
        gpu->proven_count = 0;
        gpu_note_failure(gpu, why.message);
    }
}
