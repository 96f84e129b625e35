#include "client/files/api.h"

bool files_copy_options(void *ours, size_t size, const void *theirs, struct error *error)
{
    size_t given = theirs ? *(const size_t *)theirs : 0;
    if (given < sizeof(given) || given > 4 * KIB)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "options are missing, or their size is not the struct's sizeof");
    while (given > size && ((const uint8_t *)theirs)[given - 1] == 0)
        given--;
    if (given > size)
        return error_set(error, STATUS_UNIMPLEMENTED,
                         "an option is set that libtensord-files " TENSORD_VERSION
                         " does not have; upgrade it");
    memcpy(memset(ours, 0, size), theirs, given);
    *(size_t *)ours = size;
    return true;
}

bool files_read_options(struct tensord_file_options *ours,
                        const struct tensord_file_options *theirs, struct error *error)
{
    if (!files_copy_options(ours, sizeof(*ours), theirs, error))
        return false;
    if (!ours->path || !*ours->path)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the file's path is empty");
    return (unsigned)ours->format <= TENSORD_FORMAT_FILES ||
           error_set(error, STATUS_INVALID_ARGUMENT, "there is no format %d", (int)ours->format);
}

bool files_adopt_failure(tensord_error *failure, struct error *error)
{
    error->status = status_of_failure(tensord_error_status(failure));
    error_set(error, error->status, "%s", tensord_error_message(failure));
    tensord_error_free(failure);
    return false;
}

tensord_status files_fail(const struct error *error, tensord_error **error_out)
{
    if (error_out)
        *error_out = tensord_error_new((tensord_status)error->status, error->message);
    return (tensord_status)error->status;
}
