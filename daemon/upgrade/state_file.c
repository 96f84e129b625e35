#include "daemon/upgrade/state_file.h"

#include "common/framing.h"

#include <errno.h>
#include <unistd.h>

#define BLOCK_SIZE (256 * KIB)

bool state_file_flush(struct state_file *file)
{
    while (byte_queue_size(&file->buffer)) {
        struct bytes rest = byte_queue_peek(&file->buffer);
        ssize_t written = write(file->fd, rest.data, rest.size);
        if (written < 0) {
            file->failure = errno;
            return false;
        }
        byte_queue_pop(&file->buffer, (size_t)written);
        file->size += (size_t)written;
    }
    return true;
}

bool state_file_put(void *argument, const Pb__SavedRecord *record)
{
    struct state_file *file = argument;
    return framing_add_message(&file->buffer, &record->base) &&
           (byte_queue_size(&file->buffer) < BLOCK_SIZE || state_file_flush(file));
}

/* By position, since the program that checks the file and the one that takes over share its offset.
 */
static bool read_more(struct state_file *file, struct error *error)
{
    uint8_t *room = byte_queue_reserve(&file->buffer, BLOCK_SIZE);
    if (!room)
        return error_no_memory(error);
    ssize_t size = pread(file->fd, room, byte_queue_room(&file->buffer), (off_t)file->size);
    if (size < 0)
        return error_set_errno(error, errno, "cannot read the saved state");
    byte_queue_commit(&file->buffer, (size_t)size);
    file->size += (size_t)size;
    return size || error_set(error, STATUS_DATA_LOSS, "the saved state is cut short");
}

const Pb__SavedRecord *state_file_get(struct state_file *file, struct arena *arena,
                                      struct error *error)
{
    struct bytes frame;
    while (!framing_take(&file->buffer, &frame))
        if (!read_more(file, error))
            return NULL;
    const Pb__SavedRecord *record =
        pb__saved_record__unpack(&arena->allocator, frame.size, frame.data);
    if (!record)
        error_set(error, STATUS_DATA_LOSS, "the saved state is damaged");
    return record;
}

void state_file_close(struct state_file *file)
{
    if (file->fd >= 0)
        close(file->fd);
    file->fd = -1;
    byte_queue_release(&file->buffer);
}
