/* The messages about a client's GPU memory. */
#include "common/proto_convert.h"
#include "common/text.h"
#include "daemon/local/client.h"
#include "daemon/report/staged_notes.h"

#include <inttypes.h>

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
    error_set(&why, STATUS_OK, "%s (pid %" PRIu32 ")%s%.*s: %.*s", client->process,
              client->caller.pid, note->gpu.len ? " on GPU " : "", BYTES_FORMAT(text_of(note->gpu)),
              BYTES_FORMAT(text_of(note->text)));
    staged_note(client_context(client), reason, why.message);
}
