#include "daemon/peer/hello.h"

#include "common/proto_convert.h"
#include "common/text.h"
#include "daemon/transport/tcp/tcp.h"

#define PROTOCOL_VERSION 1
#define RELEASE_WITHOUT_NAME "0.1.0"

static_assert((int)PB__HELLO__TRANSPORT__AUTO == TRANSPORT_AUTO &&
                  (int)PB__HELLO__TRANSPORT__RDMA == TRANSPORT_RDMA &&
                  (int)PB__HELLO__TRANSPORT__TCP == TRANSPORT_TCP,
              "the hello numbers transports as the settings do");

static unsigned usable_streams(int64_t streams)
{
    return (unsigned)MIN(MAX(streams, 1), TCP_STREAMS_MAX);
}

struct hello hello_of_daemon(const struct context *context, const char *address,
                             struct key_name key)
{
    const struct settings *settings = context->settings;
    struct hello hello = {
        .boot = context->boot,
        .features = PEER_FEATURES_KNOWN,
        .release = TENSORD_VERSION,
        .key = key,
        .transport = settings->transport,
        .encrypt = settings->tcp.encrypt,
        .streams = usable_streams(settings->tcp.streams),
    };
    utf8_copy(hello.name, sizeof(hello.name), bytes_of_string(settings->name));
    utf8_copy(hello.address.text, sizeof(hello.address.text), bytes_of_string(address));
    return hello;
}

Pb__Hello hello_to_message(const struct hello *hello)
{
    Pb__Hello message = PB__HELLO__INIT;
    message.version = message.oldest_version = PROTOCOL_VERSION;
    message.features = hello->features;
    message.release = bytes_to_proto(bytes_of_string(hello->release));
    message.key_name = bytes_to_proto(bytes_of_string(hello->key.text));
    message.boot = hello->boot;
    message.name = bytes_to_proto(bytes_of_string(hello->name));
    message.address = bytes_to_proto(bytes_of_string(hello->address.text));
    message.transport = (Pb__Hello__Transport)hello->transport;
    message.encrypt = hello->encrypt;
    message.streams = hello->streams;
    return message;
}

bool hello_from_message(const Pb__Hello *message, struct hello *hello, struct error *error)
{
    if (message->oldest_version > PROTOCOL_VERSION || message->version < PROTOCOL_VERSION)
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "one daemon speaks protocol versions %u to %u and the other %d: upgrade "
                         "the older",
                         message->oldest_version, message->version, PROTOCOL_VERSION);
    if (PEER_FEATURES_NEEDED & ~message->features)
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "a hello lacks the protocol features 0x%x",
                         (unsigned)(PEER_FEATURES_NEEDED & ~message->features));
    if (message->boot == 0 || message->name.len == 0 || message->name.data[0] == '\0' ||
        (unsigned)message->transport > TRANSPORT_TCP)
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "a hello has no boot identity, no name, or an unknown transport");
    *hello = (struct hello){
        .boot = message->boot,
        .features = message->features,
        .release = RELEASE_WITHOUT_NAME,
        .transport = (enum transport_choice)message->transport,
        .encrypt = message->encrypt,
        .streams = usable_streams(message->streams),
    };
    utf8_copy(hello->name, sizeof(hello->name), bytes_from_proto(message->name));
    utf8_copy(hello->address.text, sizeof(hello->address.text), bytes_from_proto(message->address));
    utf8_copy(hello->key.text, sizeof(hello->key.text), bytes_from_proto(message->key_name));
    if (message->release.len)
        utf8_copy(hello->release, sizeof(hello->release), bytes_from_proto(message->release));
    return true;
}

bool hello_from_answer(const Pb__Control *answer, struct hello *hello, struct error *error)
{
    if (answer->kind_case == PB__CONTROL__KIND_HELLO)
        return hello_from_message(answer->hello, hello, error);
    if (answer->kind_case != PB__CONTROL__KIND_GOODBYE)
        return error_set(error, STATUS_INTERNAL, "it did not answer the hello with its own");
    goodbye_to_error(answer->goodbye, error);
    return false;
}

static bool can_try_rdma(struct link_end end, struct error *obstacle)
{
    if (end.hello->transport == TRANSPORT_TCP)
        return error_set(obstacle, STATUS_FAILED_PRECONDITION, "%s has transport = tcp",
                         end.hello->name);
    return end.no_rdma.size == 0 || error_set(obstacle, STATUS_UNAVAILABLE, "on %s, %.*s",
                                              end.hello->name, BYTES_FORMAT(end.no_rdma));
}

bool hello_agree(struct link_end ours, struct link_end theirs, struct terms *terms,
                 struct error *error)
{
    const struct hello *insistent = ours.hello->transport == TRANSPORT_RDMA     ? ours.hello
                                    : theirs.hello->transport == TRANSPORT_RDMA ? theirs.hello
                                                                                : NULL;
    *terms = (struct terms){
        .uses_rdma = can_try_rdma(ours, error) && can_try_rdma(theirs, error),
        .may_fall_back = !insistent,
        .encrypt = ours.hello->encrypt || theirs.hello->encrypt,
        .streams = MIN(ours.hello->streams, theirs.hello->streams),
    };
    if (terms->uses_rdma)
        return true;
    if (insistent)
        return error_prefix(error, "%s has transport = rdma, and RDMA cannot be used",
                            insistent->name);
    if (ours.hello->transport == TRANSPORT_AUTO)
        utf8_copy(terms->fallback_reason, sizeof(terms->fallback_reason),
                  bytes_of_string(error->message));
    return true;
}

void goodbye_to_error(const Pb__Goodbye *goodbye, struct error *error)
{
    struct bytes text = bytes_from_proto(goodbye->message);
    error_set(error, goodbye->code ? status_of_failure(goodbye->code) : STATUS_UNAVAILABLE, "%.*s",
              BYTES_FORMAT(text.size ? text : bytes_of_string("no reason was given")));
}
