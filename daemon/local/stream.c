#include "daemon/local/stream.h"

#include <endian.h>
#include <errno.h>
#include <linux/sockios.h>
#include <stdalign.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#define FRAME_HEAD sizeof(uint32_t)
#define SMALLEST_READ (4 * KIB)
#define LARGEST_READ (64 * KIB)
#define KEPT_CAPACITY (128 * KIB)
#define UNCLAIMED_DESCRIPTORS_MAX (2 * DESCRIPTORS_PER_MESSAGE)

struct control {
    alignas(struct cmsghdr) char space[CMSG_SPACE(DESCRIPTORS_PER_MESSAGE * sizeof(int))];
};

static void buffer_free(struct stream *stream, struct buffer *buffer)
{
    stream->context->counters.bookkeeping_bytes -= buffer->capacity;
    free(buffer->data);
    *buffer = (struct buffer){0};
}

/* Room for `size` more bytes at the end, or NULL. */
static uint8_t *buffer_reserve(struct stream *stream, struct buffer *buffer, size_t size)
{
    size_t used = buffer_size(buffer);
    if (buffer->capacity - buffer->end < size && buffer->start >= used && buffer->start) {
        memcpy(buffer->data, buffer->data + buffer->start, used);
        buffer->start = 0;
        buffer->end = used;
    }
    if (buffer->capacity - buffer->end < size) {
        size_t capacity = MAX(2 * buffer->capacity, buffer->end + size);
        uint8_t *data = realloc(buffer->data, capacity);
        if (!data)
            return NULL;
        stream->context->counters.bookkeeping_bytes += capacity - buffer->capacity;
        buffer->data = data;
        buffer->capacity = capacity;
    }
    return buffer->data + buffer->end;
}

static bool buffer_put(struct stream *stream, struct buffer *buffer, const void *item, size_t size)
{
    uint8_t *room = buffer_reserve(stream, buffer, size);
    if (!room)
        return false;
    memcpy(room, item, size);
    buffer->end += size;
    return true;
}

static bool buffer_take(struct buffer *buffer, void *item, size_t size)
{
    if (buffer_size(buffer) < size)
        return false;
    memcpy(item, buffer->data + buffer->start, size);
    buffer->start += size;
    return true;
}

static void buffer_rewind_if_empty(struct stream *stream, struct buffer *buffer)
{
    if (buffer_size(buffer))
        return;
    buffer->start = buffer->end = 0;
    if (buffer->capacity > KEPT_CAPACITY)
        buffer_free(stream, buffer);
}

static bool keep_descriptor(struct stream *stream, int fd)
{
    bool kept = buffer_size(&stream->arrived) < UNCLAIMED_DESCRIPTORS_MAX * sizeof(fd) &&
                buffer_put(stream, &stream->arrived, &fd, sizeof(fd));
    if (!kept && fd >= 0)
        close(fd);
    return kept;
}

static bool keep_descriptors(struct stream *stream, struct msghdr *header, struct error *error)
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
                                 "it sent more than %d descriptors that no request asked for",
                                 UNCLAIMED_DESCRIPTORS_MAX);
}

enum stream_read stream_read(struct stream *stream, struct error *error)
{
    struct buffer *input = &stream->input;
    /* A quiet client keeps a small buffer; one that filled it gets a large one. */
    size_t wanted = input->end == input->capacity && input->end ? LARGEST_READ : SMALLEST_READ;
    buffer_rewind_if_empty(stream, input);
    uint8_t *room = buffer_reserve(stream, input, wanted);
    if (!room) {
        error_no_memory(error);
        return READ_FAILED;
    }
    struct control control;
    struct iovec part = {room, input->capacity - input->end};
    struct msghdr header = {
        .msg_iov = &part,
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof(control),
    };
    ssize_t size = recvmsg(stream->fd, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (size < 0)
        return errno == EAGAIN || errno == EINTR ? READ_SOME : READ_END;
    input->end += (size_t)size;
    if (!keep_descriptors(stream, &header, error))
        return READ_FAILED;
    return size ? READ_SOME : READ_END;
}

bool stream_next_frame(struct stream *stream, struct bytes *frame, struct error *error)
{
    struct buffer *input = &stream->input;
    *frame = (struct bytes){0};
    uint32_t size;
    if (buffer_size(input) < FRAME_HEAD) {
        if (input->capacity > KEPT_CAPACITY)
            buffer_rewind_if_empty(stream, input);
        return true;
    }
    memcpy(&size, input->data + input->start, FRAME_HEAD);
    size = le32toh(size);
    if (size > FRAME_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "it sent a request of %u bytes; the limit is %llu", size, FRAME_MAX);
    if (buffer_size(input) - FRAME_HEAD >= size) {
        *frame = (struct bytes){input->data + input->start + FRAME_HEAD, size};
        input->start += FRAME_HEAD + size;
        return true;
    }
    const struct context *context = stream->context;
    return buffer_size(input) <= KEPT_CAPACITY ||
           context->counters.bookkeeping_bytes <= context->settings->limits.bookkeeping ||
           error_set(error, STATUS_RESOURCE_EXHAUSTED,
                     "limits.bookkeeping leaves no room for a request of %u bytes", size);
}

int stream_take_descriptor(struct stream *stream, struct error *error)
{
    int fd = -1;
    if (!buffer_take(&stream->arrived, &fd, sizeof(fd)))
        error_set(error, STATUS_INVALID_ARGUMENT, "the request came without its descriptor");
    else if (fd < 0)
        error_set(error, STATUS_RESOURCE_EXHAUSTED,
                  "the daemon has no descriptors left: raise its LimitNOFILE (ulimit -n)");
    return fd;
}

bool stream_queue_descriptor(struct stream *stream, struct memory *memory)
{
    if (stream->is_deaf)
        return true;
    return buffer_put(stream, &stream->departing, &memory, sizeof(void *)) && memory_ref(memory);
}

bool stream_queue_frame(struct stream *stream, const ProtobufCMessage *message)
{
    size_t size = protobuf_c_message_get_packed_size(message);
    stream->queued += FRAME_HEAD + size;
    if (stream->is_deaf)
        return true;
    uint8_t *room = buffer_reserve(stream, &stream->output, FRAME_HEAD + size);
    if (!room)
        return false;
    uint32_t head = htole32((uint32_t)size);
    memcpy(room, &head, FRAME_HEAD);
    stream->output.end += FRAME_HEAD + protobuf_c_message_pack(message, room + FRAME_HEAD);
    return true;
}

static void drop_departing(struct stream *stream, size_t count)
{
    struct memory *memory;
    while (count-- && buffer_take(&stream->departing, &memory, sizeof(void *)))
        memory_unref(memory);
}

/* Unread descriptors count against our own limit, so one client must not pile them up. */
static bool may_send_descriptors(struct stream *stream)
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

static enum stream_flush give_up_or_wait(struct stream *stream, int cause)
{
    if (cause == EAGAIN || cause == EINTR)
        return FLUSH_WHEN_WRITABLE;
    if (cause == ETOOMANYREFS || cause == ENOBUFS || cause == ENOMEM)
        return FLUSH_LATER;
    stream_stop_writing(stream);
    return FLUSH_DONE;
}

enum stream_flush stream_flush(struct stream *stream, int attachment)
{
    struct buffer *output = &stream->output;
    while (buffer_size(output)) {
        struct buffer departing = stream->departing;
        if (buffer_size(&departing) && !may_send_descriptors(stream))
            return FLUSH_LATER;
        int fds[DESCRIPTORS_PER_MESSAGE];
        size_t count = 0;
        struct memory *memory;
        while (count < ARRAY_SIZE(fds) && buffer_take(&departing, &memory, sizeof(void *)))
            fds[count++] = memory->fd;

        /* One byte carries a batch, so that no frame can end before its descriptors are out. */
        struct iovec data = {output->data + output->start,
                             buffer_size(&departing) ? 1 : buffer_size(output)};
        ssize_t sent = attachment >= 0 ? send_with(stream->fd, data, &attachment, 1)
                                       : send_with(stream->fd, data, fds, count);
        if (sent < 0)
            return give_up_or_wait(stream, errno);
        attachment = -1;
        output->start += (size_t)sent;
        stream->written += (size_t)sent;
        stream->descriptors_unread += count;
        drop_departing(stream, count);
    }
    buffer_rewind_if_empty(stream, output);
    return FLUSH_DONE;
}

void stream_stop_writing(struct stream *stream)
{
    stream->is_deaf = true;
    drop_departing(stream, SIZE_MAX);
    buffer_free(stream, &stream->departing);
    buffer_free(stream, &stream->output);
}

void stream_close(struct stream *stream)
{
    stream_stop_writing(stream);
    for (int fd; buffer_take(&stream->arrived, &fd, sizeof(fd));)
        if (fd >= 0)
            close(fd);
    buffer_free(stream, &stream->arrived);
    buffer_free(stream, &stream->input);
    close(stream->fd);
    stream->fd = -1;
}
