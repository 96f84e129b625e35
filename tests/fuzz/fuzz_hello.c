/* What a daemon that has the key says before a link is up. */
#include "common/arena.h"
#include "common/proto_convert.h"
#include "daemon/peer/hello.h"
#include "daemon/transport/tcp/tcp.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Whatever each end wishes, both must come to the same terms. */
static void check_terms(const struct hello *theirs, struct bytes no_rdma)
{
    for (enum transport_choice wish = TRANSPORT_AUTO; wish <= TRANSPORT_TCP; wish++) {
        struct hello ours = {.name = "ours", .transport = wish, .streams = 2};
        struct link_end ends[] = {{.hello = &ours}, {theirs, no_rdma}};
        struct terms here;
        struct terms there;
        struct error error;
        bool agreed = hello_agree(ends[0], ends[1], &here, &error);
        assert(agreed == hello_agree(ends[1], ends[0], &there, &error));
        assert(here.uses_rdma == there.uses_rdma && here.encrypt == there.encrypt &&
               here.streams == there.streams && here.streams >= 1);
        assert(!agreed || wish != TRANSPORT_RDMA || here.uses_rdma);
        assert(!agreed || wish != TRANSPORT_AUTO || here.uses_rdma || here.fallback_reason[0]);
    }
}

static void read_hello(const Pb__Hello *message)
{
    struct hello hello;
    struct hello again;
    struct error error;
    if (!hello_from_message(message, &hello, &error))
        return;
    assert(hello.streams <= TCP_STREAMS_MAX);
    Pb__Hello written = hello_to_message(&hello);
    bool read_back = hello_from_message(&written, &again, &error);
    assert(read_back && again.boot == hello.boot && strcmp(again.name, hello.name) == 0);
    check_terms(&hello, bytes_from_proto(message->address));

    struct address address;
    if (address_parse(bytes_from_proto(message->address), 1, &address, &error)) {
        struct address_text text = address_format(&address);
        read_back = address_parse(bytes_of_string(text.text), 2, &address, &error);
        assert(read_back && strcmp(text.text, address_format(&address).text) == 0);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena;
    arena_init(&arena, MIB);
    const Pb__Control *message = pb__control__unpack(&arena.allocator, size, data);
    if (message && message->kind_case == PB__CONTROL__KIND_HELLO) {
        read_hello(message->hello);
    } else if (message && message->kind_case == PB__CONTROL__KIND_GOODBYE) {
        struct error error;
        goodbye_to_error(message->goodbye, &error);
        assert(error.status != STATUS_OK && error.status < STATUS_COUNT);
    }
    arena_release(&arena);
    return 0;
}
