#include "client/lib/stream.h"

#include "client/lib/api.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define HEADER_SIZE sizeof(uint32_t)
#define READ_BYTES (32 * KIB)
#define DESCRIPTORS_PER_MESSAGE 253

static bool make_room(struct stream_buffer *buffer, size_t size, struct error *error)
{
    if (buffer->start == buffer->end)
        buffer->start = buffer->end = 0;
    if (buffer->capacity - buffer->end >= size)
        return true;
    if (buffer->start) {
        memmove(buffer->data, buffer->data + buffer->start, buffer->end - buffer->start);
        buffer->end -= buffer->start;
        buffer->start = 0;
    }
    /* Room to spare keeps those moves rare while a backlog lasts. */
    return array_reserve(&buffer->data, &buffer->capacity, 2 * buffer->end + size, 1, error);
}

static bool queue_descriptor(struct stream *stream, int fd, struct error *error)
{
    if (!array_reserve(&stream->outgoing, &stream->outgoing_capacity, stream->outgoing_count + 1,
                       sizeof(*stream->outgoing), error))
        return false;
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (copy < 0)
        return error_set_errno(error, errno, "cannot pass a descriptor to tensord");
    stream->outgoing[stream->outgoing_count++] =
        (struct stream_descriptor){copy, stream->sent + stream_unsent(stream)};
    return true;
}

bool stream_queue(struct stream *stream, const Pb__Request *request, int fd, struct error *error)
{
    size_t size = pb__request__get_packed_size(request);
    if (size > STREAM_FRAME_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the request takes %zu bytes and the limit is %llu: use strides, or fewer "
                         "pieces",
                         size, STREAM_FRAME_MAX);
    struct stream_buffer *output = &stream->output;
    if (!make_room(output, HEADER_SIZE + size, error) ||
        (fd >= 0 && !queue_descriptor(stream, fd, error)))
        return false;
    uint32_t header = htole32((uint32_t)size);
    memcpy(output->data + output->end, &header, HEADER_SIZE);
    output->end +=
        HEADER_SIZE + pb__request__pack(request, output->data + output->end + HEADER_SIZE);
    return true;
}

static ssize_t send_with_descriptor(int socket, void *data, size_t size, int fd)
{
    union {
        struct cmsghdr header;
        uint8_t space[CMSG_SPACE(sizeof(int))];
    } control = {.space = {0}};
    control.header.cmsg_len = CMSG_LEN(sizeof(int));
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
    struct msghdr message = {.msg_iov = &(struct iovec){data, size},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof(control)};
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* Each descriptor goes with the first byte of its frame. */
static ssize_t send_some(struct stream *stream, int socket)
{
    uint8_t *data = stream->output.data + stream->output.start;
    struct stream_descriptor *next = stream->outgoing;
    size_t is_due = stream->outgoing_count && next->position == stream->sent;
    size_t size = stream->outgoing_count > is_due ? next[is_due].position - stream->sent
                                                  : stream_unsent(stream);
    if (!is_due)
        return send(socket, data, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    ssize_t sent = send_with_descriptor(socket, data, size, next->fd);
    if (sent > 0) {
        close(next->fd);
        memmove(next, next + 1, --stream->outgoing_count * sizeof(*next));
    }
    return sent;
}

enum stream_result stream_write(struct stream *stream, int socket)
{
    while (stream_unsent(stream)) {
        ssize_t sent = send_some(stream, socket);
        if (sent < 0)
            return errno == EAGAIN || errno == EINTR || errno == ENOBUFS || errno == ETOOMANYREFS
                       ? STREAM_AGAIN
                       : STREAM_ENDED;
        stream->output.start += (size_t)sent;
        stream->sent += (size_t)sent;
    }
    return STREAM_DONE;
}

static void keep_descriptors(struct stream *stream, struct msghdr *message)
{
    stream->lost_descriptors |= (message->msg_flags & MSG_CTRUNC) != 0;
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    if (!header || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
        return;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
        int fd;
        struct error error;
        memcpy(&fd, CMSG_DATA(header) + at, sizeof(fd));
        if (array_reserve(&stream->incoming, &stream->incoming_capacity, stream->incoming_count + 1,
                          sizeof(int), &error)) {
            stream->incoming[stream->incoming_count++] = fd;
        } else {
            close(fd);
            stream->lost_descriptors = true;
        }
    }
}

/* The size of the first frame with its header, or 0 if that is not known yet. */
static size_t frame_size(const struct stream_buffer *input)
{
    uint32_t header;
    if (input->end - input->start < HEADER_SIZE)
        return 0;
    memcpy(&header, input->data + input->start, HEADER_SIZE);
    return HEADER_SIZE + le32toh(header);
}

enum stream_result stream_read(struct stream *stream, int socket)
{
    struct stream_buffer *input = &stream->input;
    struct error error;
    if (frame_size(input) > HEADER_SIZE + STREAM_FRAME_MAX || !make_room(input, READ_BYTES, &error))
        return STREAM_ENDED;
    union {
        struct cmsghdr header;
        uint8_t space[CMSG_SPACE(DESCRIPTORS_PER_MESSAGE * sizeof(int))];
    } control;
    struct iovec room = {input->data + input->end, input->capacity - input->end};
    struct msghdr message = {.msg_iov = &room,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof(control)};
    ssize_t size = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (size < 0 && (errno == EAGAIN || errno == EINTR))
        return STREAM_DONE;
    if (size <= 0)
        return STREAM_ENDED;
    input->end += (size_t)size;
    keep_descriptors(stream, &message);
    /* A read also stops short at descriptors. */
    return (size_t)size == room.iov_len || message.msg_controllen ? STREAM_AGAIN : STREAM_DONE;
}

bool stream_take_frame(struct stream *stream, struct bytes *frame)
{
    struct stream_buffer *input = &stream->input;
    size_t size = frame_size(input);
    if (!size || size > input->end - input->start)
        return false;
    *frame = (struct bytes){input->data + input->start + HEADER_SIZE, size - HEADER_SIZE};
    input->start += size;
    return true;
}

int stream_take_descriptor(struct stream *stream)
{
    if (!stream->incoming_count)
        return -1;
    int fd = stream->incoming[0];
    memmove(stream->incoming, stream->incoming + 1, --stream->incoming_count * sizeof(int));
    return fd;
}

void stream_drop_output(struct stream *stream)
{
    while (stream->outgoing_count)
        close(stream->outgoing[--stream->outgoing_count].fd);
    stream->output.start = stream->output.end;
}

void stream_reset(struct stream *stream)
{
    stream_drop_output(stream);
    while (stream->incoming_count)
        close(stream->incoming[--stream->incoming_count]);
    free(stream->output.data);
    free(stream->input.data);
    free(stream->outgoing);
    free(stream->incoming);
    *stream = (struct stream){0};
}
