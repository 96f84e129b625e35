#include "client/lib/socket/frames.h"

#include "common/framing.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#define READ_BYTES (32 * KIB)
#define DESCRIPTORS_PER_MESSAGE 253

struct outgoing_descriptor {
    int fd;
    uint64_t position; /* of its frame, in all that is ever sent */
};

bool frames_queue(struct frames *frames, const Pb__Request *request, int fd, struct error *error)
{
    size_t size = pb__request__get_packed_size(request);
    if (size > FRAME_BYTES_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the request takes %zu bytes and the limit is %llu: use strides, or fewer "
                         "pieces",
                         size, FRAME_BYTES_MAX);
    /* Reserved first, so that a descriptor is never queued without its frame. */
    if (!byte_queue_reserve(&frames->output, FRAMING_HEADER_SIZE + size))
        return error_no_memory(error);
    if (fd >= 0) {
        struct outgoing_descriptor copy = {fcntl(fd, F_DUPFD_CLOEXEC, 0),
                                           frames->sent + frames_unsent(frames)};
        if (copy.fd < 0)
            return error_set_errno(error, errno, "cannot pass a descriptor to tensord");
        if (!byte_queue_append(&frames->outgoing, (struct bytes){(uint8_t *)&copy, sizeof(copy)})) {
            close(copy.fd);
            return error_no_memory(error);
        }
    }
    pb__request__pack(request, framing_add(&frames->output, size));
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
static ssize_t send_some(struct frames *frames, int socket)
{
    struct bytes output = byte_queue_peek(&frames->output);
    struct bytes queued = byte_queue_peek(&frames->outgoing);
    struct outgoing_descriptor next[2];
    size_t count = MIN(queued.size / sizeof(*next), ARRAY_SIZE(next));
    if (count)
        memcpy(next, queued.data, count * sizeof(*next));
    size_t is_due = count && next->position == frames->sent;
    size_t size = count > is_due ? next[is_due].position - frames->sent : output.size;
    if (!is_due)
        return send(socket, output.data, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    ssize_t sent = send_with_descriptor(socket, (void *)output.data, size, next->fd);
    if (sent > 0) {
        close(next->fd);
        byte_queue_consume(&frames->outgoing, sizeof(*next));
    }
    return sent;
}

enum frames_result frames_write(struct frames *frames, int socket)
{
    while (frames_unsent(frames)) {
        ssize_t sent = send_some(frames, socket);
        if (sent < 0)
            return errno == EAGAIN || errno == EINTR || errno == ENOBUFS || errno == ETOOMANYREFS
                       ? FRAMES_AGAIN
                       : FRAMES_ENDED;
        byte_queue_consume(&frames->output, (size_t)sent);
        frames->sent += (size_t)sent;
    }
    return FRAMES_DONE;
}

static void keep_descriptors(struct frames *frames, struct msghdr *message)
{
    frames->lost_descriptors |= (message->msg_flags & MSG_CTRUNC) != 0;
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    if (!header || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
        return;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
        int fd;
        memcpy(&fd, CMSG_DATA(header) + at, sizeof(fd));
        if (!byte_queue_append(&frames->incoming, (struct bytes){(uint8_t *)&fd, sizeof(fd)})) {
            close(fd);
            frames->lost_descriptors = true;
        }
    }
}

enum frames_result frames_read(struct frames *frames, int socket)
{
    struct byte_queue *input = &frames->input;
    uint8_t *end =
        framing_body_size(input) > FRAME_BYTES_MAX ? NULL : byte_queue_reserve(input, READ_BYTES);
    if (!end)
        return FRAMES_ENDED;
    union {
        struct cmsghdr header;
        uint8_t space[CMSG_SPACE(DESCRIPTORS_PER_MESSAGE * sizeof(int))];
    } control;
    struct iovec room = {end, byte_queue_room(input)};
    struct msghdr message = {.msg_iov = &room,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof(control)};
    ssize_t size = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (size < 0 && (errno == EAGAIN || errno == EINTR))
        return FRAMES_DONE;
    if (size <= 0)
        return FRAMES_ENDED;
    byte_queue_commit(input, (size_t)size);
    keep_descriptors(frames, &message);
    /* A read also stops short at descriptors. */
    return (size_t)size == room.iov_len || message.msg_controllen ? FRAMES_AGAIN : FRAMES_DONE;
}

int frames_take_descriptor(struct frames *frames)
{
    int fd;
    return byte_queue_take(&frames->incoming, &fd, sizeof(fd)) ? fd : -1;
}

void frames_drop_output(struct frames *frames)
{
    for (struct outgoing_descriptor next; byte_queue_take(&frames->outgoing, &next, sizeof(next));)
        close(next.fd);
    byte_queue_release(&frames->outgoing);
    byte_queue_release(&frames->output);
}

void frames_reset(struct frames *frames)
{
    frames_drop_output(frames);
    while (frames_descriptor_count(frames))
        close(frames_take_descriptor(frames));
    byte_queue_release(&frames->incoming);
    byte_queue_release(&frames->input);
    *frames = (struct frames){0};
}
