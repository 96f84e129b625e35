#include "daemon/local/stream.h"

#include <errno.h>
#include <linux/sockios.h>
#include <stdalign.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#define SMALLEST_READ (4 * KIB)
#define LARGEST_READ (64 * KIB)
#define KEPT_CAPACITY (128 * KIB)
#define UNCLAIMED_DESCRIPTORS_MAX (2 * DESCRIPTORS_PER_MESSAGE)

#define CLOSES_WAITING_MAX 4096

struct control {
    alignas(struct cmsghdr) char space[CMSG_SPACE(DESCRIPTORS_PER_MESSAGE * sizeof(int))];
};

void stream_recount(struct client_stream *stream)
{
    size_t held = stream->input.capacity + stream->output.capacity + stream->arrived.capacity +
                  stream->departing.capacity;
    if (!stream->account || held == stream->charged)
        return;
    bookkeeping_refund(stream->account, &stream->charged);
    bookkeeping_add(stream->account, &stream->charged, held);
}

static bool keep_descriptor(struct client_stream *stream, int fd)
{
    bool kept = byte_queue_size(&stream->arrived) < UNCLAIMED_DESCRIPTORS_MAX * sizeof(fd) &&
                stream->login->closes.count < CLOSES_WAITING_MAX &&
                byte_queue_append(&stream->arrived, (struct bytes){(uint8_t *)&fd, sizeof(fd)});
    if (!kept && fd >= 0)
        login_close(stream->login, fd);
    return kept;
}

static bool keep_descriptors(struct client_stream *stream, struct msghdr *header,
                             struct error *error)
{
    bool kept_all = true;
    for (struct cmsghdr *part = CMSG_FIRSTHDR(header); part; part = CMSG_NXTHDR(header, part)) {
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t at = 0; at < part->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
            int fd;
            memcpy(&fd, CMSG_DATA(part) + at, sizeof(fd));
            kept_all &= keep_descriptor(stream, fd);
        }
    }
    /* Our descriptor table was full. The request that wanted this one is told so. */
    if (header->msg_flags & MSG_CTRUNC)
        kept_all &= keep_descriptor(stream, -1);
    return kept_all || error_set(error, STATUS_RESOURCE_EXHAUSTED,
                                 "it sent too many descriptors that no request asked for");
}

enum stream_read stream_read(struct client_stream *stream, struct error *error)
{
    struct byte_queue *input = &stream->input;
    /* A quiet client keeps a small buffer; one that filled it gets a large one. */
    size_t wanted = stream->filled_input ? LARGEST_READ : SMALLEST_READ;
    byte_queue_trim(input, KEPT_CAPACITY);
    uint8_t *room = byte_queue_reserve(input, wanted);
    stream_recount(stream);
    if (!room) {
        error_no_memory(error);
        return READ_FAILED;
    }
    struct control control;
    struct iovec part = {room, byte_queue_room(input)};
    struct msghdr header = {
        .msg_iov = &part,
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof(control),
    };
    ssize_t size = recvmsg(stream->fd, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (size < 0)
        return errno == EAGAIN || errno == EINTR ? READ_SOME : READ_END;
    stream->filled_input = (size_t)size == part.iov_len;
    byte_queue_commit(input, (size_t)size);
    if (!keep_descriptors(stream, &header, error))
        return READ_FAILED;
    return size ? READ_SOME : READ_END;
}

bool stream_next_frame(struct client_stream *stream, struct bytes *frame, struct error *error)
{
    struct byte_queue *input = &stream->input;
    *frame = (struct bytes){0};
    size_t size = framing_body_size(input);
    if (size > FRAME_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "it sent a request of %zu bytes; the limit is %llu", size, FRAME_MAX);
    if (framing_take(input, frame))
        return true;
    byte_queue_trim(input, KEPT_CAPACITY);
    stream_recount(stream);
    return byte_queue_size(input) <= KEPT_CAPACITY ||
           bookkeeping_check(stream->account, 0, error) ||
           error_prefix(error, "there is no room for a request of %zu bytes", size);
}

int stream_take_descriptor(struct client_stream *stream, struct error *error)
{
    int fd = -1;
    if (!byte_queue_take(&stream->arrived, &fd, sizeof(fd)))
        error_set(error, STATUS_INVALID_ARGUMENT, "the request came without its descriptor");
    else if (fd < 0)
        error_set(error, STATUS_RESOURCE_EXHAUSTED,
                  "the daemon has no descriptors left: raise its LimitNOFILE (ulimit -n)");
    return fd;
}

bool stream_queue_descriptor(struct client_stream *stream, struct memory *memory)
{
    if (stream->is_deaf)
        return true;
    struct bytes pointer = {(uint8_t *)&memory, sizeof(void *)};
    return byte_queue_append(&stream->departing, pointer) && memory_ref(memory);
}

bool stream_queue_frame(struct client_stream *stream, const ProtobufCMessage *message)
{
    size_t size = protobuf_c_message_get_packed_size(message);
    stream->queued += FRAMING_HEADER_SIZE + size;
    if (stream->is_deaf)
        return true;
    uint8_t *body = framing_add(&stream->output, size);
    if (body)
        protobuf_c_message_pack(message, body);
    stream_recount(stream);
    return body != NULL;
}

const struct memory *stream_departing_memory(const struct client_stream *stream, size_t index)
{
    const struct memory *memory;
    memcpy(&memory, byte_queue_peek(&stream->departing).data + index * sizeof(void *),
           sizeof(void *));
    return memory;
}

static void drop_departing(struct client_stream *stream, size_t count)
{
    struct memory *memory;
    while (count-- && byte_queue_take(&stream->departing, &memory, sizeof(void *)))
        memory_unref(memory);
}

/* Unread descriptors count against our own limit, so one client must not pile them up. */
static bool may_send_descriptors(struct client_stream *stream)
{
    int queued;
    if (stream->descriptors_unread && ioctl(stream->fd, SIOCOUTQ, &queued) == 0 && queued == 0)
        stream->descriptors_unread = 0;
    return stream->descriptors_unread <
           (size_t)MIN(stream->context->settings->limits.descriptors, DESCRIPTORS_PER_MESSAGE);
}

static ssize_t send_with(int socket_fd, struct iovec data, const int *fds, size_t count)
{
    if (count == 0)
        return send(socket_fd, data.iov_base, data.iov_len, MSG_DONTWAIT | MSG_NOSIGNAL);
    struct control control = {0};
    struct msghdr header = {
        .msg_iov = &data,
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = CMSG_SPACE(count * sizeof(int)),
    };
    struct cmsghdr *part = CMSG_FIRSTHDR(&header);
    *part = (struct cmsghdr){CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(part), fds, count * sizeof(int));
    return sendmsg(socket_fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static enum stream_flush give_up_or_wait(struct client_stream *stream, int cause)
{
    if (cause == EAGAIN || cause == EINTR)
        return FLUSH_WHEN_WRITABLE;
    if (cause == ETOOMANYREFS || cause == ENOBUFS || cause == ENOMEM)
        return FLUSH_LATER;
    stream_stop_writing(stream);
    return FLUSH_DONE;
}

enum stream_flush stream_flush(struct client_stream *stream, int attachment)
{
    struct byte_queue *output = &stream->output;
    while (byte_queue_size(output)) {
        struct bytes departing = byte_queue_peek(&stream->departing);
        if (departing.size && !may_send_descriptors(stream))
            return FLUSH_LATER;
        int fds[DESCRIPTORS_PER_MESSAGE];
        size_t count = MIN(departing.size / sizeof(void *), ARRAY_SIZE(fds));
        for (size_t i = 0; i < count; i++)
            fds[i] = stream_departing_memory(stream, i)->fd;

        /* One byte carries a batch, so that no frame can end before its descriptors are out. */
        struct bytes unsent = byte_queue_peek(output);
        struct iovec data = {(void *)unsent.data,
                             count * sizeof(void *) < departing.size ? 1 : unsent.size};
        ssize_t sent = attachment >= 0 ? send_with(stream->fd, data, &attachment, 1)
                                       : send_with(stream->fd, data, fds, count);
        if (sent < 0)
            return give_up_or_wait(stream, errno);
        attachment = -1;
        byte_queue_pop(output, (size_t)sent);
        byte_queue_trim(output, KEPT_CAPACITY);
        stream->written += (size_t)sent;
        stream->descriptors_unread += count;
        drop_departing(stream, count);
    }
    stream_recount(stream);
    return FLUSH_DONE;
}

void stream_stop_writing(struct client_stream *stream)
{
    stream->is_deaf = true;
    drop_departing(stream, SIZE_MAX);
    byte_queue_release(&stream->departing);
    workers_release(stream->context->workers, &stream->output);
    stream_recount(stream);
}

void stream_close(struct client_stream *stream)
{
    for (int fd; byte_queue_take(&stream->arrived, &fd, sizeof(fd));)
        if (fd >= 0)
            login_close(stream->login, fd);
    byte_queue_release(&stream->arrived);
    byte_queue_release(&stream->input);
    stream_stop_writing(stream);

    /* Unread requests may carry descriptors, which closing the socket would close too. */
    int unread;
    shutdown(stream->fd, SHUT_RDWR);
    if (ioctl(stream->fd, SIOCINQ, &unread) == 0 && unread == 0)
        close(stream->fd);
    else
        login_close(stream->login, stream->fd);
    stream->fd = -1;
}
