/* The input as a client's requests to a whole daemon, after a greeting and one region. */
#include "daemon/config/config.h"
#include "daemon/local/client.h"
#include "daemon/parts.h"
#include "daemon/peer/peers.h"
#include "daemon/rendezvous/core.h"
#include "daemon/report/log.h"

#include <event2/event.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define REGION_SIZE 4096

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The linker's --wrap turns every peer into this host, so that no input can dial anything. */
__typeof__(peers_route) __real_peers_route, __wrap_peers_route;
__typeof__(peers_ping) __real_peers_ping, __wrap_peers_ping, __wrap_peers_doctor;

struct rv_route *__wrap_peers_route(struct peers *peers, struct bytes peer, struct error *error)
{
    (void)peer;
    return __real_peers_route(peers, bytes_of_string("local"), error);
}

bool __wrap_peers_ping(struct peers *peers, struct bytes peer, int64_t timeout, peers_answer *done,
                       void *argument, struct error *error)
{
    (void)peer;
    return __real_peers_ping(peers, bytes_of_string("local"), timeout, done, argument, error);
}

bool __wrap_peers_doctor(struct peers *peers, struct bytes peer, int64_t timeout,
                         peers_answer *done, void *argument, struct error *error)
{
    return __wrap_peers_ping(peers, peer, timeout, done, argument, error);
}

static struct daemon *start_daemon(void)
{
    static struct settings settings;
    char folder[] = "/tmp/tensord-fuzz-XXXXXX";
    char socket[64];
    assert(mkdtemp(folder));
    snprintf(socket, sizeof(socket), "daemon.socket=%s/socket", folder);
    const char *overrides[] = {socket, "daemon.listen=127.0.0.1:0", "daemon.transport=tcp",
                               "gpu.direct=yes"};
    struct error error;
    assert(config_load(
        &(struct config_source){.overrides = overrides, .override_count = ARRAY_SIZE(overrides)},
        &settings, &error));
    free(settings.key_file);
    assert(asprintf(&settings.key_file, "%s/key", folder) > 0);
    settings.key_file_is_default = true;
    log_configure(LEVEL_ERROR, FORMAT_TEXT);
    struct daemon *daemon = daemon_new(event_base_new(), &settings, -1, &error);
    assert(daemon);
    unlink(settings.key_file);
    unlink(settings.socket);
    rmdir(folder);
    return daemon;
}

static void send_frame(int fd, const uint8_t *data, uint32_t size, int attachment)
{
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct iovec parts[] = {{&size, sizeof(size)}, {(void *)data, size}};
    struct msghdr header = {.msg_iov = parts, .msg_iovlen = ARRAY_SIZE(parts)};
    if (attachment >= 0) {
        header.msg_control = control;
        header.msg_controllen = sizeof(control);
        struct cmsghdr *head = CMSG_FIRSTHDR(&header);
        *head = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(head), &attachment, sizeof(int));
    }
    sendmsg(fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void run_until_idle(struct context *context)
{
    for (int turns = 0; turns < 3 || !workers_are_idle(context->workers); turns++)
        event_base_loop(context->base, turns < 3 ? EVLOOP_NONBLOCK : EVLOOP_ONCE);
}

static void send_input(struct context *context, int fd, const uint8_t *data, size_t size)
{
    static const uint8_t greeting[] = {0x08, 1, 0x5A, 2, 0x08, 1};
    static const uint8_t attach[] = {0x08, 2, 0x62, 2, 0x08, 1};
    int region = memfd_create("region", MFD_ALLOW_SEALING);
    assert(ftruncate(region, REGION_SIZE) == 0 && fcntl(region, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    send_frame(fd, greeting, sizeof(greeting), -1);
    send_frame(fd, attach, sizeof(attach), region);

    /* Seven bits of size and one for a descriptor make a frame, and a size of 0 lets the daemon
     * catch up. What is left goes as it is. */
    while (size && (data[0] & 0x7FU) < size) {
        uint32_t length = data[0] & 0x7FU;
        if (length)
            send_frame(fd, data + 1, length, data[0] & 0x80 ? region : -1);
        else
            run_until_idle(context);
        data += 1 + length;
        size -= 1 + length;
    }
    send(fd, data, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    close(region);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct daemon *daemon;
    if (!daemon)
        daemon = start_daemon();
    struct context *context = daemon_context(daemon);
    int ends[2];
    assert(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    daemon->rv->last_ticket = 0; /* so that an input can answer a Fetch */
    client_accept(daemon->local, ends[1]);
    send_input(context, ends[0], data, size);
    run_until_idle(context);
    run_until_idle(context);
    close(ends[0]);
    while (context->counters.clients || context->counters.receives ||
           context->counters.parked_requests)
        event_base_loop(context->base, EVLOOP_ONCE);
    rendezvous_empty(daemon->rv);
    run_until_idle(context);
    assert(context->counters.regions == 0 && context->counters.tensors == 0);
    return 0;
}
